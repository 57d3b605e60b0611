package dlock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// A removal takes one ticket off the server, through an outage too. For its first
// second, while a caller may wait for it, it has a goroutine of its own. Then it
// is an orphan, and one sweep retries them all.
type removal struct {
	ticket    *ticket
	confirmed bool // the server is known to have had the ticket, so a failure is worth an event
	begun     time.Time
	pass      pass // for run, and then for the sweep
	failure   lastFailure
	attempts  atomic.Int32 // those begun
	settled   atomic.Bool  // no more attempts are needed

	finish  sync.Once
	done    chan struct{} // closed when settled or orphaned, after the two below are set
	gone    bool          // the ticket had vanished before
	refusal error
}

func (t *ticket) removeLocked() *removal {
	c := t.client
	delete(c.tickets, t)
	r := &removal{ticket: t, confirmed: t.held || !t.until.IsZero(), begun: time.Now(), done: make(chan struct{})}
	if c.store.connected.Err() != nil {
		r.end(false, nil)
	} else {
		c.store.tasks.run(r.run)
	}
	return r
}

// run makes its second attempt with no pause: the usual failure is an idle
// connection that was cut, and the next one works.
func (r *removal) run() {
	s := r.ticket.client.store
	for retry, pause := s.backoff(), time.Duration(0); !r.attempt(&r.pass); pause = retry.NextBackOff() {
		if time.Since(r.begun)+pause >= answerTime || !outage.Sleep(s.connected, pause) {
			r.orphan()
			r.end(false, nil)
			return
		}
	}
}

// hedge starts an attempt beside one that has had no answer. A connection that a
// firewall has dropped gives no error, and would use up all of Unlock's time.
func (r *removal) hedge() {
	if r.attempts.Load() > 0 && !r.settled.Load() {
		r.ticket.client.store.tasks.run(func() { r.attempt(new(pass)) })
	}
}

// attempt reports whether there is no need for another.
func (r *removal) attempt(p *pass) bool {
	t, s := r.ticket, r.ticket.client.store
	s.removing.enter(s.connected, p)
	defer p.leave(false)
	if r.settled.Load() {
		return true
	}
	if s.connected.Err() != nil {
		r.end(false, nil)
		return true
	}
	r.attempts.Add(1)
	status, err := s.remove(t.Ticket)
	p.leave(err == nil)
	if err != nil && !backend.IsPermanent(err) {
		if r.confirmed {
			s.events.retry(s.connected, &r.failure, Event{Names: []string{t.Name}, Mode: t.Mode, Start: r.begun, Err: err})
		}
		return false
	}
	if r.settled.Swap(true) {
		return true
	}
	if err != nil {
		err = fmt.Errorf("dlock: the server refuses to release the lock, which stays taken: %w", err)
		if r.confirmed {
			s.events.emit(s.connected, Event{Kind: EventReleaseFailed, Names: []string{t.Name}, Mode: t.Mode, Start: r.begun, Err: err})
		}
	}
	// If any other attempt has begun, that may be what removed the ticket.
	r.end(err == nil && status == backend.Gone && r.attempts.Load() == 1, err)
	return true
}

func (r *removal) end(gone bool, refusal error) {
	r.finish.Do(func() {
		r.gone, r.refusal = gone, refusal
		close(r.done)
	})
}

// result returns what is known so far.
func (r *removal) result() (gone bool, refusal error) {
	select {
	case <-r.done:
		return r.gone, r.refusal
	default:
		return false, nil
	}
}

// orphan leaves r to the sweep. A ticket that has surely expired is forgotten,
// so that a long outage piles nothing up.
func (r *removal) orphan() {
	c := r.ticket.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.store.connected.Err() != nil || time.Since(r.begun) >= 2*c.ttl {
		return
	}
	c.orphans = append(c.orphans, r)
	c.unreleased++
	if !c.sweeping {
		c.sweeping = true
		c.store.tasks.run(c.sweep)
	}
}

// sweep retries the orphans, a batch at a time, until none is left.
func (c *Client) sweep() {
	retry := c.store.backoff()
	var succeeded atomic.Bool
	for {
		// One success shows a server that is back, for which the rest need not wait.
		if !succeeded.Swap(false) {
			outage.Sleep(c.store.connected, retry.NextBackOff())
		}
		batch := c.nextOrphans()
		if len(batch) == 0 {
			return
		}
		_ = sideBySide(batch, func(r *removal) error {
			if r.attempt(&r.pass) {
				succeeded.Store(true)
			} else {
				r.orphan()
			}
			return nil
		})
		c.mu.Lock()
		c.unreleased -= len(batch)
		c.mu.Unlock()
	}
}

// nextOrphans ends the sweep if it returns none.
func (c *Client) nextOrphans() (batch []*removal) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.orphans) == 0 || c.store.connected.Err() != nil {
		c.orphans, c.unreleased, c.sweeping = nil, 0, false
		return nil
	}
	n := min(len(c.orphans), maxSideBySide)
	batch, c.orphans = c.orphans[:n], c.orphans[n:]
	return batch
}

// await waits up to d for removals, and reports whether all are done.
func await(ctx context.Context, d time.Duration, removals []*removal) bool {
	if len(removals) == 0 {
		return true
	}
	timeout := time.NewTimer(d)
	defer timeout.Stop()
	for _, r := range removals {
		select {
		case <-r.done:
		case <-timeout.C:
			return false
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// linger gives the clean-up of a failed call a moment, so that on a healthy
// network the caller's next call does not meet the ticket of its last.
func linger(ctx context.Context, cause error, removals ...*removal) {
	if errors.Is(cause, ErrBusy) {
		await(ctx, answerTime, removals)
	} else {
		await(context.WithoutCancel(ctx), 50*time.Millisecond, removals)
	}
}
