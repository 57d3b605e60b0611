package simulation

import (
	"context"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dlock/dlock/internal/outage"
)

// openingTrip caps a session's round trips until Open has returned. Open has 5 s
// in all, for as many requests as it likes, whatever the TTL.
const openingTrip = 100 * ms

// A conn is the client's end of a connection. As in TCP, each direction keeps its
// order, and what was written still arrives after Close. The network's lock guards it.
type conn struct {
	net      *network
	link     *link
	readable chan struct{}
	timer    *time.Timer // for the one reader

	pipes    [2]pipe // by direction
	unread   string  // by the client
	unparsed string  // by the node
	channels []string
	deadline time.Time
	closed   bool
	reset    bool
}

type pipe struct {
	queue []message
	mute  bool // a message was lost, so none after it can arrive
}

// A message with no data is the client's goodbye.
type message struct {
	data      string
	sent, due time.Duration
}

func netError(op string, err error) error { return &net.OpError{Op: op, Net: "tcp", Err: err} }

func (n *network) dial(ctx context.Context, s *session, addr string) (net.Conn, error) {
	l := s.links[slices.IndexFunc(s.links, func(l *link) bool { return strings.HasPrefix(addr, nodeName(l.node.index)+":") })]
	n.mu.Lock()
	trip := n.wayLocked(l, requests) + n.wayLocked(l, replies)
	if n.hitLocked(l, bothWays, func(f *fault) bool { return f.kind == slow }) {
		n.shakeLocked(l, n.now()+min(trip, outage.Limit)) // a dial meets the delay both ways, until it times out
	}
	n.mu.Unlock()
	outage.Sleep(ctx, trip)

	n.mu.Lock()
	defer n.mu.Unlock()
	for ctx.Err() == nil && (s.crashed || n.hitLocked(l, bothWays, func(f *fault) bool { return f.holds() || f.loses() })) {
		n.awaitLocked(ctx)
	}
	if err := ctx.Err(); err != nil {
		return nil, netError("dial", err)
	}
	if n.hitLocked(l, bothWays, (*fault).refuses) {
		return nil, netError("dial", syscall.ECONNREFUSED)
	}
	c := &conn{net: n, link: l, readable: make(chan struct{}, 1), timer: time.NewTimer(0)}
	l.conns = append(l.conns, c)
	return c, nil
}

// wayLocked draws how long one message takes.
func (n *network) wayLocked(l *link, way direction) time.Duration {
	trip := l.session.trips[l.node.index]
	if !l.session.opened {
		trip = min(trip, openingTrip)
	}
	d := time.Duration(float64(trip/2) * (1 - n.jitter*n.dice.Float64()))
	for _, f := range n.active {
		if f.kind == slow && f.hits(l, way) {
			d += f.delay
			n.shakeLocked(l, n.now()+d)
		}
	}
	return d
}

func (c *conn) sendLocked(way direction, data string) {
	n, p := c.net, &c.pipes[way]
	if c.reset || c.link.session.crashed {
		return
	}
	m := message{data, n.now(), n.now() + n.wayLocked(c.link, way)}
	for _, f := range n.active {
		if f.kind != flaky || !f.hits(c.link, way) {
			continue
		}
		switch n.dice.IntN(12) {
		case 0:
			p.mute = true
		case 1:
			c.resetLocked()
			return
		case 2, 3:
			m.due += n.dice.between(0, f.delay)
			n.shakeLocked(c.link, m.due)
		}
	}
	p.queue = append(p.queue, m)
	n.scheduleLocked(m.due, func() { c.pumpLocked(way) })
}

// pumpLocked delivers the messages that are due.
func (c *conn) pumpLocked(way direction) {
	n, p := c.net, &c.pipes[way]
	for len(p.queue) > 0 && p.queue[0].due <= n.now() && !n.hitLocked(c.link, way, (*fault).holds) {
		m := p.queue[0]
		p.queue = p.queue[1:]
		p.mute = p.mute || n.hitLocked(c.link, way, (*fault).loses)
		switch {
		case m.data == "":
			c.resetLocked()
		case p.mute:
			n.shakeLocked(c.link, n.now()+noticeTime(c.link.session.ttl))
		case way == requests:
			c.link.node.receive(c, m)
		case !c.link.session.crashed:
			c.unread += m.data
			signal(c.readable)
		}
	}
}

// resumeLocked sends again what a fault has held up. Each connection does so at
// a moment of its own, so requests reach the nodes in different orders.
func (c *conn) resumeLocked() {
	for way := range bothWays {
		if queue := c.pipes[way].queue; len(queue) > 0 && queue[0].due <= c.net.now() {
			queue[0].due = c.net.now() + c.net.dice.between(0, c.net.roundTrip)
			c.net.scheduleLocked(queue[0].due, func() { c.pumpLocked(way) })
		}
	}
}

func (c *conn) resetLocked() {
	c.reset, c.pipes = true, [2]pipe{}
	c.link.conns = slices.DeleteFunc(c.link.conns, func(other *conn) bool { return other == c })
	for _, channel := range c.channels {
		c.link.node.unsubscribe(c, channel)
	}
	signal(c.readable)
}

func (c *conn) Read(b []byte) (int, error) {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	for {
		var expired <-chan time.Time
		switch {
		case c.closed:
			return 0, netError("read", net.ErrClosed)
		case c.unread != "":
			n := copy(b, c.unread)
			c.unread = c.unread[n:]
			return n, nil
		case c.reset:
			return 0, netError("read", syscall.ECONNRESET)
		case c.deadline.IsZero():
		case time.Now().Before(c.deadline):
			c.timer.Reset(time.Until(c.deadline))
			expired = c.timer.C
		default:
			return 0, netError("read", os.ErrDeadlineExceeded)
		}
		c.net.mu.Unlock()
		select {
		case <-c.readable:
		case <-expired:
		}
		c.net.mu.Lock()
	}
}

// Write never blocks, so it has no use for a deadline.
func (c *conn) Write(b []byte) (int, error) {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	switch {
	case c.closed:
		return 0, netError("write", net.ErrClosed)
	case c.reset:
		return 0, netError("write", syscall.EPIPE)
	case len(b) > 0:
		c.sendLocked(requests, string(b))
	}
	return len(b), nil
}

func (c *conn) Close() error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	if c.closed {
		return netError("close", net.ErrClosed)
	}
	c.closed = true
	c.sendLocked(requests, "")
	signal(c.readable)
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.net.mu.Lock()
	defer c.net.mu.Unlock()
	c.deadline = t
	signal(c.readable)
	return nil
}

func (c *conn) SetDeadline(t time.Time) error    { return c.SetReadDeadline(t) }
func (c *conn) SetWriteDeadline(time.Time) error { return nil }
func (c *conn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (c *conn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
