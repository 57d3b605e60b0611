package dlock

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// sweepBatch bounds the goroutines that an outage can tie up in clean-up.
const sweepBatch = 256

// An orphan is a ticket to remove. Once it has surely lapsed it is forgotten, so
// that a long outage piles nothing up.
type orphan struct {
	backend.Ticket
	lapsed time.Time
}

// A removal yields the result of the first attempt to remove a ticket.
type removal = <-chan backend.Status

func nothingToRemove() removal {
	done := make(chan backend.Status)
	close(done)
	return done
}

// remove takes the ticket off the server, through an outage too. It needs
// Client.mu.
func (t *ticket) remove() removal {
	c := t.client
	delete(c.tickets, t)
	if c.connected.Err() != nil {
		return nothingToRemove()
	}
	first := make(chan backend.Status, 1)
	c.tasks.run(func() { first <- c.tryRemove(orphan{t.Ticket, time.Now().Add(2 * c.ttl)}) })
	return first
}

// tryRemove makes one attempt, and leaves the ticket to sweep if it fails.
func (c *Client) tryRemove(t orphan) backend.Status {
	ctx, cancel := c.request()
	defer cancel()
	status, err := c.backend.Remove(ctx, t.Ticket)
	if err == nil {
		return status
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !backend.IsPermanent(err) && c.connected.Err() == nil && time.Now().Before(t.lapsed) {
		c.orphans = append(c.orphans, t)
		if !c.sweeping {
			c.sweeping = true
			c.tasks.run(c.sweep)
		}
	}
	return backend.Unknown
}

// sweep retries failed removals until none is left.
func (c *Client) sweep() {
	retry := c.backoff()
	for failed := true; ; {
		if failed {
			outage.Sleep(c.connected, retry.NextBackOff())
		}
		c.mu.Lock()
		if len(c.orphans) == 0 || c.connected.Err() != nil {
			c.orphans, c.sweeping = nil, false
			c.mu.Unlock()
			return
		}
		n := min(len(c.orphans), sweepBatch)
		batch, left := c.orphans[:n], len(c.orphans)-n
		c.orphans = c.orphans[n:]
		c.mu.Unlock()

		var attempts sync.WaitGroup
		for _, t := range batch {
			attempts.Go(func() { c.tryRemove(t) })
		}
		attempts.Wait()

		c.mu.Lock()
		failed = len(c.orphans) > left
		c.mu.Unlock()
	}
}

// await waits up to d for removals, and reports whether one found its ticket gone.
func await(ctx context.Context, d time.Duration, removals []removal) (gone bool) {
	if len(removals) == 0 {
		return false
	}
	timeout := time.NewTimer(d)
	defer timeout.Stop()
	for _, r := range removals {
		select {
		case status := <-r:
			gone = gone || status == backend.Gone
		case <-timeout.C:
			return gone
		case <-ctx.Done():
			return gone
		}
	}
	return gone
}

// linger gives the clean-up of a failed call a moment, so that on a healthy
// network the caller's next call does not meet the ticket of its last.
func linger(ctx context.Context, cause error, removals ...removal) {
	if errors.Is(cause, ErrBusy) {
		await(ctx, answerTime, removals)
	} else {
		await(context.WithoutCancel(ctx), 50*time.Millisecond, removals)
	}
}
