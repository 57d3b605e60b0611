package dlock

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dlock/dlock/backend"
)

const (
	maxValue = 256 << 10
	// maxKeep is for ever, and within what every store's clock can add.
	maxKeep = 100 * 365 * 24 * time.Hour
)

// Record is the value that a holder has put under a name.
type Record struct {
	Value []byte
	// Token is that of the hold that wrote it.
	Token int64
}

// Put stores value, of at most 256 KiB, under the lease's name for at least keep.
// The record outlives the hold. A keep of 0 deletes it. For a [Multi], the name
// is the one that was listed first.
//
// The store accepts the record only while it still has this write hold, in one
// atomic step. Otherwise Put returns [ErrLost], so a holder that was frozen or cut
// off cannot overwrite the next one's record. A hold that is not for writing gets
// [errors.ErrUnsupported].
//
// A Put that returns an error may still have been stored. Once the hold has ended,
// [Client.Get] tells, except on RedLock: there a Put that failed, or that was under
// way when the hold ended, can appear after the next holder's Get has missed it,
// until a later Put succeeds. Package once allows for that.
func (l *Lease) Put(ctx context.Context, value []byte, keep time.Duration) error {
	switch {
	case len(value) > maxValue:
		return fmt.Errorf("dlock: a record has at most %d bytes, not %d", maxValue, len(value))
	case keep < 0:
		return fmt.Errorf("dlock: a record cannot be kept for %v", keep)
	}
	c, t := l.lock.client, l.tickets[l.lock.first]
	r := backend.Record{Value: bytes.Clone(value), Token: t.token} // the request can outlive the call
	c.mu.Lock()
	err := l.checkWriterLocked()
	if err == nil {
		t.lastPut++
		r.Seq = t.lastPut
	}
	c.mu.Unlock()
	if err != nil {
		return err
	}

	status, err := c.store.put(ctx, t.Ticket, r, min(keep, maxKeep))

	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && (status == backend.Held || status == backend.Revoked) {
		t.answeredPut = max(t.answeredPut, r.Seq)
		return nil
	}
	if err == nil && l.checkWriterLocked() == nil {
		t.loseNowLocked(errVanished)
	}
	if ended := l.checkWriterLocked(); ended != nil { // which may be what ended ctx
		return ended
	}
	return err
}

func (l *Lease) checkWriterLocked() error {
	switch err := l.checkLocked(); {
	case errors.Is(err, ErrLost):
		return err
	case err != nil:
		return errUnlocked
	case l.mode != Write:
		return fmt.Errorf("dlock: %w: only a write hold can put a record", errors.ErrUnsupported)
	}
	return nil
}

// Get returns the last record that was put under name, or [ErrNoRecord]. It takes
// no lock, and is never stale: it sees every Put that succeeded before it began.
func (c *Client) Get(ctx context.Context, name string) (Record, error) {
	if err := checkName(name); err != nil {
		return Record{}, err
	}
	if err := c.awaitOpen(ctx); err != nil {
		return Record{}, err
	}
	r, err := c.store.get(ctx, name)
	switch {
	case err != nil:
		return Record{}, err
	case r.Token == 0:
		return Record{}, ErrNoRecord
	}
	return Record{Value: r.Value, Token: r.Token + c.offset}, nil
}
