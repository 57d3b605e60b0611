package dlock

import (
	"context"
	"time"
)

// A cohort is the goroutines of one client that want one name with [Cohort].
// Only the one whose turn it is talks to the server.
type cohort struct {
	key  cohortKey
	turn chan struct{} // full during a turn; a channel serves its senders in order

	// Client.mu guards the rest.
	members int
	kept    *ticket // the grant, between two turns
	left    int     // how many more turns the grant gives
}

// A cohortKey has the label, because all the turns show that of their one ticket.
type cohortKey struct{ name, label string }

// takeTurn returns a ticket that holds the name: the cohort's, or a new one.
func (l *lock) takeTurn(ctx context.Context, limit waitLimit) (*ticket, error) {
	c, name := l.client, l.names[0]
	if limit.over() { // only the server can tell a rival from an outage
		return l.obtain(ctx, name, limit)
	}
	c.mu.Lock()
	key := cohortKey{name, l.label}
	g := c.cohorts[key]
	if g == nil {
		g = &cohort{key: key, turn: make(chan struct{}, 1)}
		c.cohorts[key] = g
	}
	g.members++
	c.mu.Unlock()

	select {
	case g.turn <- struct{}{}:
		return l.useTurn(ctx, g, limit)
	case <-ctx.Done():
	case <-c.store.accepting.Done():
	case <-at(limit.giveUp):
	}
	c.mu.Lock()
	c.leaveCohortLocked(g)
	c.mu.Unlock()
	if err := c.store.interrupted(ctx); err != nil {
		return nil, err
	}
	return l.obtain(ctx, name, limit)
}

func (l *lock) useTurn(ctx context.Context, g *cohort, limit waitLimit) (*ticket, error) {
	c, name := l.client, l.names[0]
	c.mu.Lock()
	t := g.kept
	g.kept = nil
	c.mu.Unlock()
	if t != nil {
		return t, nil // if it was lost meanwhile, Lease.add finds out
	}

	t, err := l.obtain(ctx, name, limit)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil {
		<-g.turn
		c.leaveCohortLocked(g)
		return nil, err
	}
	t.cohort, g.left = g, l.cohort-1
	return t, nil
}

// passOnLocked ends the turn that the ticket served, if any. It reports whether the
// cohort keeps the ticket for the next turn.
func (t *ticket) passOnLocked() bool {
	g := t.cohort
	if g == nil {
		return false
	}
	// A Put that has had no answer could land in the next turn, which has the same token.
	keep := g.members > 1 && g.left > 0 && !t.downgraded && t.answeredPut == t.lastPut && t.checkLocked() == nil
	if keep {
		g.kept = t
		g.left--
		t.limit = time.Time{} // MaxHold counts for each turn
	}
	<-g.turn
	t.client.leaveCohortLocked(g)
	return keep
}

// leaveCohortLocked removes a grant that was kept for a member who has since left.
func (c *Client) leaveCohortLocked(g *cohort) {
	if g.members--; g.members > 0 {
		return
	}
	delete(c.cohorts, g.key)
	if g.kept != nil {
		g.kept.removeLocked().start()
	}
}
