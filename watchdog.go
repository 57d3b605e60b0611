package dlock

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// renewalStep is the size of a round's first request, and the most replies that
// are applied under one hold of Client.mu.
const renewalStep = 1024

// watchdog renews all the client's tickets in rounds, every third of the TTL.
// Within a round it retries those that got no answer. It can only move deadlines
// on: a timer ends each lease if no reply comes.
func (c *Client) watchdog() {
	s := c.store
	defer c.roundTimer.Stop()
	var again <-chan time.Time
	for retry := s.backoff(); ; {
		select {
		case <-c.roundTimer.C:
		case <-again:
		case <-s.accepting.Done():
			return
		}
		start := time.Now()
		err := c.renewAll(c.due())
		if again = nil; err == nil || s.accepting.Err() != nil {
			retry.Reset()
			continue
		}
		again = time.After(retry.NextBackOff() - time.Since(start))
		s.events.emit(s.accepting, Event{Kind: EventRenewalFailed, Start: start, Err: outage.Explain(context.Background(), err)})
	}
}

func (c *Client) scheduleLocked(round time.Time) {
	c.nextRound = round
	c.roundTimer.Reset(time.Until(round))
}

// renewInTimeLocked brings the next round forward if it would be too late for t,
// as when the server has granted less than the TTL.
func (c *Client) renewInTimeLocked(t *ticket, now time.Time) {
	const soonest = 10 * time.Millisecond
	left := t.until.Add(-c.grace).Sub(now)
	if by := now.Add(max(left/3*2, soonest)); left > 0 && by.Before(c.nextRound) {
		c.scheduleLocked(by)
	}
}

// A renewal remembers whether its ticket held when it was sent. A reply about a
// waiter says nothing for or against a grant that came after it.
type renewal struct {
	*ticket
	wasHeld bool
}

// due begins a round if it is time, and lists the tickets that the round has not renewed.
func (c *Client) due() []renewal {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now, period := time.Now(), c.ttl/3; !now.Before(c.nextRound) {
		c.round = now
		c.scheduleLocked(now.Add(period - now.Sub(c.nextRound)%period))
	}
	due := make([]renewal, 0, len(c.tickets))
	for t := range c.tickets {
		if t.renewed.Before(c.round) {
			due = append(due, renewal{t, t.held})
		}
	}
	return due
}

// bySeniority puts holds before waiters, and the oldest first.
func bySeniority(a, b renewal) int {
	switch {
	case a.wasHeld == b.wasHeld:
		return a.Since.Compare(b.Since)
	case a.wasHeld:
		return -1
	}
	return 1
}

// renewAll makes one attempt. If it hangs, it is left running beside the next:
// its reply still counts.
//
// Many tickets go in a few requests of growing size, by seniority, each with a
// head start on the next. If the server cannot renew them all in time, it is the
// newcomers that lose, and not the holds that were there before them.
func (c *Client) renewAll(due []renewal) (err error) {
	if len(due) > renewalStep {
		slices.SortFunc(due, bySeniority)
	}
	timeout := time.After(c.ttl / 6)
	var outcomes []chan error
	for size := renewalStep; outcomes == nil || len(due) > 0; size *= 8 {
		batch, outcome := due[:min(size, len(due))], make(chan error, 1)
		due, outcomes = due[len(batch):], append(outcomes, outcome)
		c.store.tasks.run(func() {
			defer close(outcome)
			outcome <- c.renew(batch)
		})
		if len(due) > 0 {
			select {
			case failure := <-outcome:
				err = cmp.Or(err, failure)
			case <-time.After(c.ttl / 30):
			case <-c.store.accepting.Done():
			}
		}
	}
	for _, outcome := range outcomes {
		select {
		case failure := <-outcome:
			err = cmp.Or(err, failure)
		case <-timeout:
			return cmp.Or(err, errNoAnswer)
		case <-c.store.accepting.Done():
		}
	}
	return err
}

func (c *Client) renew(batch []renewal) error {
	tickets := make([]backend.Ticket, len(batch))
	for i, r := range batch {
		tickets[i] = r.Ticket
	}
	sent := time.Now()
	// A slow reply counts for as long as the holds last, so it is not cut off much sooner.
	// A little time is left, in which a partial reply can still save some.
	states, err := c.store.renew(tickets, max(c.ttl/3, c.ttl*3/5-c.grace))

	var overtaken []renewal
	for step := range slices.Chunk(batch, renewalStep) {
		c.mu.Lock()
		for i, r := range step {
			if r.applyLocked(states[i], sent) {
				overtaken = append(overtaken, renewal{r.ticket, true})
			}
		}
		c.mu.Unlock()
		states = states[len(step):]
	}
	if overtaken != nil {
		return cmp.Or(err, c.renew(overtaken))
	}
	return err
}

// applyLocked acts on a renewal's reply. It reports whether a grant has overtaken
// the renewal, which must then be made again.
func (r renewal) applyLocked(s backend.State, sent time.Time) (overtaken bool) {
	if _, live := r.client.tickets[r.ticket]; !live || r.held && r.checkLocked() != nil {
		return false // news that comes too late revives nothing
	}
	// Another token means another entry: a late request put the ID back in the queue.
	ours := r.held && s.Token == r.token
	switch {
	case s.Status == backend.Unknown:
		// A waiter that is not renewed expires, and no notification will come. Its
		// own request then meets the cause, and can report it.
		if r.wake != nil && min(time.Since(r.renewed), time.Since(r.parked)) >= r.client.ttl {
			r.wake()
		}
		return false
	case ours && s.Status == backend.Held:
		r.extendLocked(s)
	case ours && s.Status == backend.Revoked:
		r.loseNowLocked(errRevoked)
	case r.wasHeld:
		r.loseNowLocked(errVanished)
	case r.held:
		// Waiting may be from before the grant, or from a server that has lost it.
		return true
	case s.Status == backend.Waiting:
		r.extendLocked(s)
	default:
		if s.Status != backend.Held {
			r.until = time.Time{} // a grant that is still on its way must be confirmed anew
		}
		if r.wake != nil {
			r.wake()
		}
	}
	if sent.After(r.renewed) {
		r.renewed = sent
	}
	return false
}
