package dlock

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/dlock/dlock/backend"
)

// Downgrade turns a write hold into a read hold, with no writer getting in
// between. The lease and its token stay. After [ErrUnavailable] or the
// context's error the lease is a read hold that may still keep readers out, and
// Downgrade can be called again.
func (l *Lease) Downgrade(ctx context.Context) error {
	c := l.lock.client
	if err := c.store.checkDowngrade(); err != nil {
		return err
	}
	tickets, err := l.stopWriting()
	if err != nil {
		return err
	}
	err = sideBySide(tickets, func(t *ticket) error {
		status, err := c.store.downgrade(ctx, t.Ticket)
		if status == backend.Gone {
			c.mu.Lock()
			defer c.mu.Unlock()
			t.loseNowLocked(errVanished)
		}
		return err
	})
	if err != nil {
		return err
	}
	return l.Err()
}

// stopWriting makes the lease a reader, and returns the tickets to downgrade.
// It comes before the request, which may let readers in even if it fails.
func (l *Lease) stopWriting() ([]*ticket, error) {
	l.lock.client.mu.Lock()
	defer l.lock.client.mu.Unlock()
	if err := l.checkLocked(); err != nil {
		return nil, err
	}
	if l.mode == Permit {
		return nil, fmt.Errorf("dlock: %w: a permit cannot be downgraded", errors.ErrUnsupported)
	}
	var tickets []*ticket
	for _, t := range l.tickets {
		shared := slices.ContainsFunc(t.leases, func(other *Lease) bool { return other != l && other.mode == Write })
		if shared && l.mode == Write {
			return nil, errors.New("dlock: cannot downgrade while another write lease shares the hold")
		}
		if !shared && t.Mode == Write {
			tickets = append(tickets, t)
		}
	}
	l.mode = Read
	for _, t := range tickets {
		t.downgraded = true
	}
	return tickets, nil
}
