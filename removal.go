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
// second, while a caller may wait for it, it is tried by itself. Then it
// is an orphan, and one sweep retries them all.
//
// It has no mutex, though two attempts can run at once: see hedge. The removal that
// waiter.leave makes for a request in flight has only done.
type removal struct {
	// ticket, confirmed and begun never change.
	ticket    *ticket
	confirmed bool // the server is known to have had the ticket, so a failure is worth an event
	begun     time.Time
	pass      pass // for startHere, run and the sweep, one after another; a hedge has its own
	reports   reports
	attempts  atomic.Int32 // those begun
	settled   atomic.Bool  // no more attempts are needed

	// finish sets gone and refusal, and then closes done. They are read only after that.
	finish  sync.Once
	done    chan struct{} // closed when settled or orphaned, or when Close gives it up
	gone    bool          // the server no longer had the ticket at the first attempt
	refusal error         // the permanent error with which the server kept it
}

// removeLocked returns a removal that the caller must start. Close waits for it
// from now on.
func (t *ticket) removeLocked() *removal {
	c := t.client
	delete(c.tickets, t)
	t.setWakeLocked(nil)
	c.store.tasks.add(1)
	return &removal{ticket: t, confirmed: t.held || !t.until.IsZero(), begun: time.Now(), done: make(chan struct{})}
}

func (t *ticket) remove() *removal {
	t.client.mu.Lock()
	defer t.client.mu.Unlock()
	return t.removeLocked().start()
}

// start does not block, and takes no lock.
func (r *removal) start() *removal {
	if s := r.ticket.client.store; s.connected.Err() != nil {
		r.end(false, nil)
		s.tasks.add(-1)
	} else {
		s.tasks.pool.Go(r.run)
	}
	return r
}

func startAll(removals []*removal) []*removal {
	for _, r := range removals {
		r.start()
	}
	return removals
}

// startHere is like start, but spares the first attempt a goroutine if the backend
// allows it. It may do I/O.
func (r *removal) startHere() {
	s := r.ticket.client.store
	if s.async == nil || s.connected.Err() != nil || s.removing.join(&r.pass) != nil {
		r.pass.leave(false)
		r.start()
		return
	}
	r.attempts.Add(1)
	s.async.BeginRemove(&r.ticket.Ticket, s.requestTime(0), r)
}

// Answer ends the attempt of startHere. It can come from any goroutine.
func (r *removal) Answer(state backend.State, err error) {
	s := r.ticket.client.store
	if r.pass.leave(err == nil); r.settle(state.Status, s.classify(err)) {
		s.tasks.add(-1)
	} else {
		r.start()
	}
}

// run makes its second attempt with no pause: the usual failure is an idle
// connection that was cut, and the next one works.
func (r *removal) run() {
	s := r.ticket.client.store
	defer s.tasks.add(-1)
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
	return r.settle(status, err)
}

// settle takes in an attempt's result, and reports whether it was the last.
func (r *removal) settle(status backend.Status, err error) bool {
	t, s := r.ticket, r.ticket.client.store
	if err != nil && !backend.IsPermanent(err) {
		if r.confirmed {
			s.events.retry(s.connected, &r.reports, Event{Names: []string{t.Name}, Mode: t.Mode, Start: r.begun, Err: err})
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
	if !isClosed(r.done) {
		return false, nil
	}
	return r.gone, r.refusal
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

// awaitRemovals waits up to d for removals, and reports whether all are done.
func (s *store) awaitRemovals(ctx context.Context, d time.Duration, removals []*removal) bool {
	if len(removals) == 0 || len(removals) == 1 && isClosed(removals[0].done) {
		return true
	}
	timeout := s.timers.Get().(*time.Timer)
	defer s.timers.Put(timeout)
	defer timeout.Stop()
	timeout.Reset(d)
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

// awaitCleanUp gives the clean-up of a failed call a moment, so that on a healthy
// network the caller's next call does not meet the ticket of its last.
func (s *store) awaitCleanUp(ctx context.Context, cause error, removals ...*removal) {
	if errors.Is(cause, ErrBusy) {
		s.awaitRemovals(ctx, answerTime, removals)
	} else {
		s.awaitRemovals(context.WithoutCancel(ctx), 50*time.Millisecond, removals)
	}
}
