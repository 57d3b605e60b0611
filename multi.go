package dlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

const maxNames = 64

// Multi is an exclusive lock on several names, all or nothing. Losing one name
// ends the lease, and [Lease.TokenOf] gives each name's token.
//
// It takes free names side by side, and waits for busy ones in sorted order, so
// callers that list them in any order never deadlock. While it waits for a name
// it keeps those that sort before it, and starts again if it loses one.
type Multi struct{ lock lock }

// Multi returns the lock on from 1 to 64 distinct names. Duplicates are harmless.
func (c *Client) Multi(names ...string) *Multi {
	l := c.newLock(Write, slices.Compact(slices.Sorted(slices.Values(names)))...)
	if len(l.names) == 0 || len(l.names) > maxNames {
		l.err = fmt.Errorf("%w: a Multi has from 1 to %d names, not %d", ErrInvalidName, maxNames, len(l.names))
	} else {
		l.first = slices.Index(l.names, names[0])
	}
	return &Multi{l}
}

// With returns a copy of m with the options added. MaxWait covers all the
// names together, and MaxHold counts from the last grant.
func (m *Multi) With(opts ...LockOption) *Multi { return &Multi{m.lock.with(opts)} }

// Lock waits for all the names. See [Locker].
func (m *Multi) Lock(ctx context.Context) (*Lease, error) { return m.lock.wait(ctx) }

// TryLock takes all the names if all are free. See [Locker].
func (m *Multi) TryLock(ctx context.Context) (*Lease, error) { return m.lock.try(ctx) }

// tryAhead tries all the names that the lease lacks, side by side. It keeps those
// before the first that it cannot have and gives back the rest, because to wait
// for a name while holding a later one could deadlock.
//
// It follows the grant of an earlier name. So of two calls for the same names
// only one gets here, and they cannot each take a part and both fail.
func (l *lock) tryAhead(ctx context.Context, lease *Lease, limit waitLimit) error {
	try := newWaitLimit(time.Now(), 0)
	final := !limit.answerBy.IsZero() && !limit.answerBy.After(try.answerBy)
	if try.building = limit.building; final {
		try.answerBy = limit.answerBy
	}
	var lacking []int
	for i, t := range lease.tickets {
		if t == nil {
			lacking = append(lacking, i)
		}
	}
	tickets, errs := make([]*ticket, len(l.names)), make([]error, len(l.names))
	_ = sideBySide(lacking, func(i int) error {
		tickets[i], errs[i] = l.obtain(ctx, l.names[i], try)
		return nil
	})

	var first error
	var removals []*removal
	for _, i := range lacking {
		switch {
		case tickets[i] == nil:
			first = cmp.Or(first, errs[i])
		case first == nil:
			first = lease.add(i, tickets[i])
		default:
			removals = append(removals, tickets[i].remove())
		}
	}
	l.client.store.awaitCleanUp(ctx, first, removals...)

	// A try asks for a busy name once more: its rival may be another Multi that is
	// giving it back. With no time left for that, the verdict stands.
	expired := final && !time.Now().Before(limit.answerBy)
	if !expired && (errors.Is(first, ErrBusy) || errors.Is(first, ErrUnavailable)) {
		return nil
	}
	return first
}
