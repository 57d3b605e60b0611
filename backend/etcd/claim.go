package etcd

import (
	"context"
	"errors"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/etcd/internal/cluster"
	"github.com/dlock/dlock/internal/clock"
)

var errLapsed = errors.New("etcd: the ticket has lapsed")

// A claim is this client's record of a ticket. It keeps the sweep and Close away
// from the ticket's key. The store's mu guards it.
type claim struct {
	dir, id string
	// rev is set once, when etcd confirms the key.
	rev int64
	// lease is the latest that the key is known to be on. A move that had no answer
	// may have taken it to a later one, which lasts longer.
	lease *cluster.Lease

	// expiry is a TTL after the ticket was stored or renewed, and never before an
	// Until given for it.
	expiry clock.Expiry

	// held stays true, since no ticket can get in ahead of another.
	held bool
	// resent means that an earlier take may yet land. If the key were deleted, that
	// would bring it back in another place, so its presence is not enough.
	resent bool
}

// stake makes a claim for a ticket that is about to be sent.
func (s *store) stake(ctx context.Context, dir, id string) (*claim, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, cluster.ErrClosed
	}
	if err := ctx.Err(); err != nil { // a later call may have the ticket now
		return nil, err
	}
	earlier := s.claims[id]
	if earlier != nil && earlier.expiry.Lapsed() {
		return nil, errLapsed
	}
	c := &claim{dir: dir, id: id, resent: earlier != nil}
	c.expiry.Extend(time.Now().Add(s.info.TTL))
	s.claims[id] = c
	return c, nil
}

// forget drops c, unless a later Enqueue has replaced it.
func (s *store) forget(id string, c *claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.claims[id] == c {
		delete(s.claims, id)
	}
}

// placed returns the claim of a ticket that etcd has confirmed, or nil.
func (s *store) placed(id string) *claim {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.claims[id]; c != nil && c.rev != 0 {
		return c
	}
	return nil
}

// renewClaims extends the claims of tickets, and gives up those that have expired.
func (s *store) renewClaims(tickets []backend.Ticket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for _, t := range tickets {
		if c := s.claims[t.ID]; c != nil {
			c.expiry.Extend(now.Add(s.info.TTL))
		}
	}
	for _, c := range s.claims {
		c.expiry.Check(now)
	}
}

// report adds the token and the lease's deadline to a status.
func (s *store) report(c *claim, status backend.Status) backend.State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return c.stateLocked(status)
}

func (c *claim) stateLocked(status backend.Status) backend.State {
	switch {
	case status == backend.Unknown:
		return backend.State{}
	case status == backend.Gone || c.expiry.Lapsed():
		return backend.State{Status: backend.Gone}
	}
	until := c.lease.Until()
	c.expiry.Extend(until)
	if c.held = c.held || status == backend.Held; !c.held {
		return backend.State{Status: backend.Waiting, Until: until}
	}
	return backend.State{Status: backend.Held, Token: c.rev, Until: until}
}
