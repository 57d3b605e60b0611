package zookeeper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/zookeeper/internal/session"
	"github.com/dlock/dlock/internal/clock"
)

// A server ends a session with one transaction that lists all its nodes. If that
// is larger than jute.maxbuffer, no server can read it, even from its own log.
const (
	defaultMaxBuffer = 1<<20 - 1
	minMaxBuffer     = 64<<10 - 1 // leaves a request room for the longest name
	pathExtra        = 16         // a slash, a sequence number and a length
	closeExtra       = 1024       // the headers
)

// A place is a ticket's node. The zero value is none.
type place struct {
	path    string
	token   int64
	session int64
}

// An entry is what the client knows of one of its tickets.
type entry struct {
	// busy is held while the node is made or deleted, so that a call follows
	// the outcome of one that dlock gave up on.
	busy    sync.Mutex
	dir     string // its container
	bytes   int64  // its share of the transaction that ends the session
	madeDir bool   // or tried to; under busy

	// The rest is under client.mu. Changing place needs busy too.
	place
	expiry  clock.Expiry // when the sweeper may remove it
	version int32        // of the node's data, as last read
	puts    *puts        // nil until the first Put
	held    bool
	revoked bool
	removed bool
	unsure  bool // it may have a node besides place, as after a create that failed
	listed  bool // and the session was seen to own one
}

var (
	gone       = backend.State{Status: backend.Gone}
	errRemoved = errors.New("zookeeper: the ticket is being removed")
)

// lookup returns a ticket's entry and its place, which is zero if it has none.
func (c *client) lookup(id string) (*entry, place) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[id]; e != nil && !e.removed {
		return e, e.place
	}
	return nil, place{}
}

func (c *client) unsure(e *entry) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return e.unsure
}

func (c *client) listed(e *entry) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return e.listed
}

// leaseOn returns when an entry that is renewed now may be swept.
func (c *client) leaseOn(conn *session.Conn) time.Time {
	return time.Now().Add(max(conn.TTL, c.info.TTL))
}

// report gives the state of an entry whose node was just seen at p, and keeps the
// sweeper from it for as long as that state promises. The entry may have a new
// node by now, of which p says nothing.
func (c *client) report(conn *session.Conn, e *entry, p place, held bool) backend.State {
	until := conn.ValidUntil()
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.removed || e.place != p || p.session != conn.SessionID {
		return gone
	}
	e.expiry.Extend(c.leaseOn(conn))
	switch e.held = e.held || held; {
	case !e.held:
		return backend.State{Status: backend.Waiting, Until: until}
	case e.revoked:
		return backend.State{Status: backend.Revoked, Token: e.token, Until: until}
	}
	return backend.State{Status: backend.Held, Token: e.token, Until: until}
}

// register returns the entry of t, and makes one if the session has room for it.
func (c *client) register(ctx context.Context, t backend.Ticket) (*entry, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return nil, backend.Permanent(net.ErrClosed)
	}
	if err := ctx.Err(); err != nil { // its Remove may have come and gone
		return nil, err
	}
	e := c.entries[t.ID]
	if e == nil {
		dir := c.dir(t.Name)
		e = &entry{dir: dir, bytes: int64(len(dir) + len(nodeName(t)) + pathExtra)}
		if err := c.checkRoomLocked(e.bytes); err != nil {
			return nil, err
		}
		c.entries[t.ID] = e
		c.bytes += e.bytes
	}
	if !e.removed {
		e.expiry.Extend(c.leaseOn(c.session.Last()))
	}
	return e, nil
}

// checkRoomLocked fails if the session cannot take a node of that size.
func (c *client) checkRoomLocked(bytes int64) error {
	if c.bytes+bytes <= c.opts.MaxBuffer-closeExtra {
		return nil
	}
	return backend.Permanent(fmt.Errorf("zookeeper: this client has %d holders and waiters, the most that max_buffer=%d allows: "+
		"the end of a larger session would break the servers", len(c.entries), c.opts.MaxBuffer))
}
