package redisnode

import (
	"context"
	"crypto/tls"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxIdle is below the time after which firewalls commonly forget a connection.
	maxIdle = time.Minute
	// maxKeptBuffer is what a connection keeps of the room that a large batch took.
	maxKeptBuffer = 64 << 10
)

// A conn carries runs of the script. go-redis could do that, but not let one
// goroutine begin to wait for a reply and another take over. With that, a caller
// reads a quick reply itself, and can still leave a slow one.
type conn struct {
	net.Conn
	out     request // room for the next
	in      inbox
	awaited int // replies
	used    time.Time
}

// send writes a request of so many commands.
func (c *conn) send(r request, commands int, deadline time.Time) error {
	c.out, c.awaited = r[:0], commands
	c.in = inbox{data: c.in.data[:0], missing: int64(commands)}
	if err := c.SetWriteDeadline(deadline); err != nil {
		return err
	}
	_, err := c.Write(r)
	return err
}

// receive returns a reply for each command. After a time-out it can be called again.
func (c *conn) receive(deadline time.Time) ([]any, error) {
	for err := c.SetReadDeadline(deadline); ; {
		if complete, bad := c.in.complete(); complete {
			replies, _ := decodeAll(c.in.data, c.awaited)
			return replies, nil
		} else if bad != nil {
			return nil, bad
		} else if err != nil {
			return nil, err
		}
		data := slices.Grow(c.in.data, 2<<10)
		var n int
		n, err = c.Read(data[len(data):cap(data)])
		c.in.data = data[:len(data)+n]
	}
}

// dial connects and logs in as a client with these options would. Each step has a
// time limit of its own, since on a far server they add up.
func dial(life context.Context, o *redis.Options) (_ *conn, err error) {
	ctx, cancel := context.WithTimeout(life, o.DialTimeout)
	defer cancel()
	raw, err := o.Dialer(ctx, o.Network, o.Addr)
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: raw}
	if secure, ok := raw.(*tls.Conn); ok {
		ctx, cancel := context.WithTimeout(life, o.ReadTimeout)
		defer cancel()
		err = secure.HandshakeContext(ctx)
	}
	if err == nil {
		err = c.logIn(life, o)
	}
	if err != nil {
		c.drop()
		return nil, err
	}
	return c, nil
}

func (c *conn) logIn(life context.Context, o *redis.Options) (err error) {
	user, password := o.Username, o.Password
	if o.CredentialsProviderContext != nil {
		if user, password, err = o.CredentialsProviderContext(life); err != nil {
			return err
		}
	}
	var r request
	commands := 0
	if user != "" {
		r, commands = r.words("auth", user, password), 1
	} else if password != "" {
		r, commands = r.words("auth", password), 1
	}
	if o.DB != 0 {
		r, commands = r.words("select", strconv.Itoa(o.DB)), commands+1
	}
	if commands == 0 {
		return nil
	}
	deadline := time.Now().Add(o.ReadTimeout)
	if err := c.send(r, commands, deadline); err != nil {
		return err
	}
	replies, err := c.receive(deadline)
	if len(replies) > 0 && redis.HasErrorPrefix(errorOf(replies[0]), "AUTH <password> called without") {
		replies[0] = nil // a server with no password lets anybody in, as HELLO does for go-redis
	}
	return firstError(replies, err)
}

func errorOf(reply any) error {
	err, _ := reply.(error)
	return err
}

func firstError(replies []any, otherwise error) error {
	for _, reply := range replies {
		if err := errorOf(reply); err != nil {
			return err
		}
	}
	return otherwise
}

// A pool keeps a server's idle connections. The end of their life closes them.
type pool struct {
	mu   sync.Mutex
	idle []*conn // the last one used is last
}

// take returns nil if there is none.
func (p *pool) take(now time.Time) *conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 || now.Sub(p.idle[len(p.idle)-1].used) > maxIdle {
		p.emptyLocked()
		return nil
	}
	c := p.idle[len(p.idle)-1]
	p.idle = p.idle[:len(p.idle)-1]
	return c
}

func (p *pool) put(c *conn, used time.Time) {
	if c.used = used; cap(c.out) > maxKeptBuffer || cap(c.in.data) > maxKeptBuffer {
		c.out, c.in = nil, inbox{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) < idleConns {
		p.idle = append(p.idle, c)
	} else {
		c.drop()
	}
}

// discard closes c and the idle connections, since what has spoilt one has often spoilt all.
func (p *pool) discard(c *conn) {
	c.drop()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.emptyLocked()
}

func (p *pool) emptyLocked() {
	for _, c := range p.idle {
		c.drop()
	}
	p.idle = nil
}

// drop closes the connection without the farewell of TLS, which could block.
func (c *conn) drop() {
	raw := c.Conn
	if secure, ok := raw.(*tls.Conn); ok {
		raw = secure.NetConn()
	}
	_ = raw.Close() // nothing is left to do about a failure
}
