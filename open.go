package dlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
	_ "github.com/dlock/dlock/backend/memory" // mem:// needs no import
	"github.com/dlock/dlock/internal/ability"
	"github.com/dlock/dlock/internal/outage"
)

// Open connects to the backend that url names. Its package must be imported,
// except for mem://. Open tries for 5 s to get an answer, then returns
// [ErrUnavailable]; but see [Lazy]. The context bounds the call, not the client's life.
func Open(ctx context.Context, url string, opts ...Option) (*Client, error) {
	cfg, err := configure(opts)
	if err != nil {
		return nil, err
	}
	u, err := backend.ParseURL(url)
	if err == nil {
		err = cfg.applyTo(u)
	}
	if err != nil {
		return nil, fmt.Errorf("dlock: %w", err)
	}
	open := func(ctx context.Context) (backend.Backend, error) {
		b, err := u.Open(ctx)
		if err != nil {
			return nil, fmt.Errorf("open %s: %w", u, err)
		}
		return b, nil
	}
	if cfg.lazy {
		if err := checkOffline(*u); err != nil {
			return nil, fmt.Errorf("dlock: open %s: %w", u, err)
		}
		c := newClient(cfg)
		c.store.tasks.run(func() { c.keepOpening(open) })
		return c.monitored(cfg), nil
	}
	b, err := outage.Open(ctx, open)
	if err != nil {
		return nil, err
	}
	return start(ctx, b, cfg)
}

// checkOffline returns what the driver refuses in a URL before it needs a server. It
// lets the driver open with a context that has ended, and with nothing to dial.
func checkOffline(u backend.URL) error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	u.Dial = func(context.Context, string, string) (net.Conn, error) { return nil, ctx.Err() }
	if u.Credentials != nil { // the real ones may be out of reach too
		u.Credentials = func(context.Context) (string, string, error) { return "user", "password", nil }
	}
	b, err := u.Open(ctx)
	switch {
	case err == nil:
		return b.Close()
	case backend.IsPermanent(err):
		return err
	}
	return nil
}

// New returns a client over a backend from a typed constructor, such as
// redis.New. The client closes b when it is closed, or if New fails. A database
// client that the caller gave to the constructor stays open.
func New(b backend.Backend, opts ...Option) (*Client, error) {
	if b == nil {
		return nil, errors.New("dlock: the backend is nil")
	}
	cfg, err := configure(opts)
	// A double takes the options of the real program.
	if _, double := b.(ability.Double); err == nil && !double && (cfg.dial != nil || cfg.tls != nil || cfg.credentials != nil) {
		err = errors.New("dlock: WithDialer, WithTLS and WithCredentials work only with Open")
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return start(context.Background(), b, cfg)
}

// start returns a client over a backend that is open.
func start(ctx context.Context, b backend.Backend, cfg config) (*Client, error) {
	c := newClient(cfg)
	err := c.attach(b)
	if err != nil {
		err = outage.Explain(ctx, err)
	} else if !cfg.lazy {
		err = c.await(ctx, time.Now().Add(outage.Limit), c.checkRequired)
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c.monitored(cfg), nil
}

func newClient(cfg config) *Client {
	host, _ := os.Hostname() // only shown to people
	c := &Client{
		store:    newStore(newEventQueue(cfg.observers), cfg.credentials != nil),
		owner:    backend.Owner{Host: host, PID: os.Getpid(), Label: cfg.label},
		required: cfg.require,
		opened:   make(chan struct{}),
		tickets:  map[*ticket]struct{}{},
		parked:   map[string]int{},
		cohorts:  map[cohortKey]*cohort{},
		watches:  map[string]*watch{},
	}
	c.close = sync.OnceValue(c.shutDown)
	return c
}

func (c *Client) monitored(cfg config) *Client {
	for _, start := range cfg.monitors {
		if stop := start(c); stop != nil {
			c.monitors = append(c.monitors, stop)
		}
	}
	return c
}

// attach makes b the client's backend, or closes it.
func (c *Client) attach(b backend.Backend) error {
	settings, err := b.Info().Resolve("")
	c.mu.Lock()
	if err == nil {
		err = c.store.interrupted(context.Background()) // under the mutex, so that Close finds b or we see Close
	}
	if err == nil {
		c.ttl, c.grace, c.offset = settings.TTL, settings.GracePeriod(), settings.TokenOffset
		c.store.attach(b, c.ttl)
		c.nextRound, c.roundTimer = time.Now().Add(c.ttl/3), time.NewTimer(c.ttl/3)
		c.lookAheadLocked()
		c.store.tasks.run(c.watchdog)
		close(c.opened)
	}
	c.mu.Unlock()
	if err != nil {
		return errors.Join(err, b.Close())
	}
	if double, ok := b.(ability.Double); ok {
		double.Attach(ability.Core{Lose: c.loseTicket})
	}
	return nil
}

// keepOpening opens a lazy client's backend. It goes on after a permanent error
// too, which calls report meanwhile: the server may be mended, and nobody will
// open the client again.
func (c *Client) keepOpening(open func(context.Context) (backend.Backend, error)) {
	s, began := c.store, time.Now()
	var reported reports
	for retry := outage.Backoff(2 * outage.Limit); ; {
		ctx, cancel := context.WithTimeout(s.accepting, outage.Limit)
		b, err := open(ctx)
		if cancel(); err == nil {
			err = c.attach(b)
		}
		if err == nil || s.accepting.Err() != nil {
			return
		}
		pause := retry.NextBackOff()
		if err = s.classify(err); backend.IsPermanent(err) {
			pause = time.Second
		}
		c.opening.note(err)
		s.events.retry(s.accepting, &reported, Event{Start: began, Err: err})
		if !outage.Sleep(s.accepting, pause) {
			return
		}
	}
}

func (c *Client) isOpen() bool { return isClosed(c.opened) }

// checkOpen returns why the backend is not open yet, or nil.
func (c *Client) checkOpen() error {
	if c.isOpen() {
		return nil
	}
	return cmp.Or(c.opening.last(), errNoAnswer)
}

// checkRequired returns why the client may grant nothing now, or nil.
func (c *Client) checkRequired() error {
	if err := c.checkOpen(); err != nil || c.required == 0 {
		return err
	}
	info := c.store.info()
	switch missing := c.required &^ info.Guarantees; {
	case missing == 0:
		return nil
	case info.Pending.Has(missing) && info.PendingErr != nil:
		return failedReading{fmt.Errorf("%v is not known: %w", missing, c.store.classify(info.PendingErr))}
	case info.Pending.Has(missing):
		return fmt.Errorf("%v is not known until every server has answered", missing)
	default:
		return fmt.Errorf("%w: %v is required, and this set-up is not known to give it; it gives %v", errors.ErrUnsupported, missing, info.Guarantees)
	}
}

// A failedReading keeps a required guarantee unknown.
type failedReading struct{ error }

func (f failedReading) Unwrap() error { return f.error }

// await waits until check passes or fails for good. A zero deadline is none.
func (c *Client) await(ctx context.Context, deadline time.Time, check func() error) error {
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err := c.store.interrupted(ctx); err != nil {
			return err
		}
		err := check()
		if err == nil {
			return nil
		}
		if backend.IsPermanent(err) || !deadline.IsZero() && passed(deadline) || !outage.Sleep(ctx, pause) {
			return outage.Explain(ctx, err)
		}
	}
}

// awaitOpen begins a call that must end by itself, and takes no lock.
func (c *Client) awaitOpen(ctx context.Context) error {
	return c.await(ctx, time.Now().Add(outage.Limit), c.checkOpen)
}
