package dlock

import (
	"cmp"
	"context"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// watchdog renews all the client's tickets every third of the TTL. It only ever
// adds proof: each lease has a timer of its own that ends it if none comes.
func (c *Client) watchdog() {
	period, born := c.ttl/3, time.Now()
	retry := c.backoff()
	for pause := period; ; {
		if outage.Sleep(c.accepting, pause); c.accepting.Err() != nil {
			return
		}
		start := time.Now()
		round := born.Add(start.Sub(born).Truncate(period))

		// An attempt that hangs is left running beside the next: its answer still counts.
		due := c.due(round)
		outcome := make(chan error, 1)
		c.tasks.run(func() { outcome <- c.renew(due) })
		err := errNoAnswer
		select {
		case err = <-outcome:
		case <-time.After(c.ttl / 6):
		case <-c.accepting.Done():
		}

		if pause = time.Until(round.Add(period)); err == nil || c.accepting.Err() != nil {
			retry.Reset()
			continue
		}
		pause = min(pause, retry.NextBackOff()-time.Since(start))
		c.events.emit(c.accepting, Event{Kind: EventRenewalFailed, Start: start, Err: outage.Explain(context.Background(), err)})
	}
}

// A renewal remembers whether its ticket held when it was sent. An answer about
// a waiter says nothing against a grant that came after it.
type renewal struct {
	*ticket
	wasHeld bool
}

// due lists the tickets that have not been renewed in this round.
func (c *Client) due(round time.Time) []renewal {
	c.mu.Lock()
	defer c.mu.Unlock()
	due := make([]renewal, 0, len(c.tickets))
	for t := range c.tickets {
		if t.renewed.Before(round) {
			due = append(due, renewal{t, t.held})
		}
	}
	return due
}

func (c *Client) renew(due []renewal) error {
	tickets := make([]backend.Ticket, len(due))
	for i, r := range due {
		tickets[i] = r.Ticket
	}
	ctx, cancel := context.WithTimeout(c.accepting, c.ttl/3)
	defer cancel()
	sent := time.Now()
	states, err := c.backend.Renew(ctx, tickets)
	for i, r := range due {
		if i >= len(states) || states[i].Status == backend.Unknown {
			err = cmp.Or(err, errNoAnswer)
			continue
		}
		c.mu.Lock()
		r.apply(states[i], sent)
		c.mu.Unlock()
	}
	return err
}

func (r renewal) apply(s backend.State, sent time.Time) {
	if _, live := r.client.tickets[r.ticket]; !live || r.held && r.check() != nil {
		return // news that comes too late revives nothing
	}
	if sent.After(r.renewed) {
		r.renewed = sent
	}
	// Another token means another entry: a late request put the ID back in the queue.
	ours := s.Token == r.token
	switch {
	case r.held && s.Status == backend.Held && ours:
		r.prove(s)
	case r.held && s.Status == backend.Revoked && ours:
		r.loseNow(errRevoked, true)
	case r.wasHeld:
		r.loseNow(errVanished, false)
	case s.Status == backend.Waiting:
		r.prove(s)
	case r.wake != nil:
		r.wake()
	}
}
