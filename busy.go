package dlock

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// BusyError is an [ErrBusy] that says who holds the lock. See [ExplainBusy].
type BusyError struct {
	// Name is the lock's, or the first name of a [Multi] that had a holder.
	Name string
	// Holders are as [Client.Inspect] found them just after the refusal. There
	// are none if they have left since, or if the store did not say.
	Holders []Entry
}

// Unwrap returns [ErrBusy].
func (e *BusyError) Unwrap() error { return ErrBusy }

// Error names the first three holders. Their text is quoted, so it is safe to print.
func (e *BusyError) Error() string {
	if len(e.Holders) == 0 {
		return ErrBusy.Error()
	}
	var who []string
	for _, h := range e.Holders[:min(len(e.Holders), 3)] {
		text := "another library"
		if !h.Foreign {
			text = fmt.Sprintf("host %q pid %d", h.Host, h.PID)
			if h.Label != "" {
				text += fmt.Sprintf(" label %q", h.Label)
			}
			text += fmt.Sprintf(" (%s, token %d, since %s)", h.Mode, h.Token, h.Since.UTC().Format(time.RFC3339))
		}
		who = append(who, text)
	}
	if more := len(e.Holders) - len(who); more > 0 {
		who = append(who, fmt.Sprint(more, " more"))
	}
	return fmt.Sprintf("%v: %q is held by %s", ErrBusy, e.Name, strings.Join(who, " and "))
}

// whoHolds explains an ErrBusy. A failure to do so changes nothing about it.
func (l *lock) whoHolds(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	found := make([]*BusyError, len(l.names))
	for i, name := range l.names {
		found[i] = &BusyError{Name: name}
	}
	_ = sideBySide(found, func(e *BusyError) error {
		holders, err := l.client.holders(ctx, e.Name)
		e.Holders = l.client.entries(holders)
		return err
	})
	return found[max(slices.IndexFunc(found, func(e *BusyError) bool { return len(e.Holders) > 0 }), 0)]
}
