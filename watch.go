package dlock

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

const (
	// A name is read unasked every third of the TTL, or this often if that is sooner.
	maxRecheck = 5 * time.Second
	// But a client makes only one such read in this time, however many names it watches.
	recheckSpacing = 200 * time.Millisecond
	// readSpacing keeps the watch of a hot name from taking a server's time.
	readSpacing = 5 * time.Millisecond
)

// Watch yields the holders of name now, and again whenever they change. It may
// skip states, but always ends up at the present one. It does not join the queue.
//
// It is woken by notification, and waits through an outage. A change that sends
// none, such as a lapse on Redis, is seen within a third of the TTL or 5 s, or
// within 0.2 s for each name that the client watches if that is longer.
//
// An error ends the sequence: the context's, [ErrClosed], or one that retrying
// cannot cure.
func (c *Client) Watch(ctx context.Context, name string) iter.Seq2[[]Entry, error] {
	return func(yield func([]Entry, error) bool) {
		if err := c.observe(ctx, name, func(holders []Entry) bool { return yield(holders, nil) }); err != nil {
			yield(nil, err)
		}
	}
}

// A watch reads one name's holders for all who observe it on this client.
type watch struct {
	stale chan struct{} // full if the holders must be read again
	stop  context.CancelFunc

	// Client.mu guards the rest.
	observers int
	latest    *reading // has begun, and may be done
	next      *reading // has not begun
}

// A reading is one look at the holders. Its fields are set when done is closed.
// It has no link to the next, or an observer that blocks would keep them all alive.
type reading struct {
	done    chan struct{}
	holders []Entry
	err     error
}

func newReading() *reading { return &reading{done: make(chan struct{})} }

func (w *watch) invalidate() {
	select {
	case w.stale <- struct{}{}:
	default:
	}
}

// observe calls yield with each new state, until it returns false.
func (c *Client) observe(ctx context.Context, name string, yield func([]Entry) bool) error {
	if err := checkName(name); err != nil {
		return err
	}
	if err := c.await(ctx, time.Time{}, c.checkOpen); err != nil {
		return err
	}
	if err := c.store.checkWatch(); err != nil {
		return err
	}
	w, r := c.joinWatch(name)
	defer c.leaveWatch(name, w)

	var last []Entry
	for first := true; ; first = false {
		select {
		case <-r.done:
		case <-ctx.Done():
		case <-c.store.accepting.Done():
		}
		if err := c.store.interrupted(ctx); err != nil {
			return err
		}
		if r.err != nil {
			return r.err
		}
		if first || !slices.Equal(r.holders, last) {
			if last = r.holders; !yield(slices.Clone(last)) {
				return nil
			}
		}
		r = c.readingAfter(w, r)
	}
}

// readingAfter returns a later reading than r. A slow observer skips to the present.
func (c *Client) readingAfter(w *watch, r *reading) *reading {
	c.mu.Lock()
	defer c.mu.Unlock()
	if w.latest != r {
		return w.latest
	}
	return w.next
}

// joinWatch returns the name's watch, and a reading that begins after this call.
func (c *Client) joinWatch(name string) (*watch, *reading) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := c.watches[name]
	if w == nil {
		ctx, stop := context.WithCancel(c.store.accepting)
		w = &watch{stale: make(chan struct{}, 1), stop: stop, next: newReading()}
		c.watches[name] = w
		c.store.tasks.run(func() { c.follow(ctx, name, w) })
	}
	w.observers++
	w.invalidate()
	return w, w.next
}

func (c *Client) leaveWatch(name string, w *watch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if w.observers--; w.observers == 0 {
		c.endWatchLocked(name, w)
	}
}

func (c *Client) endWatchLocked(name string, w *watch) {
	if w.stop(); c.watches[name] == w {
		delete(c.watches, name)
	}
}

// follow completes the watch's readings one after another, until one fails.
func (c *Client) follow(ctx context.Context, name string, w *watch) {
	broken := make(chan error, 1)
	c.store.tasks.run(func() { broken <- c.store.watch(ctx, name, w.invalidate) })
	for err := error(nil); err == nil; {
		c.mu.Lock()
		recheck := max(min(c.ttl/3, maxRecheck), recheckSpacing*time.Duration(len(c.watches)))
		c.mu.Unlock()
		select {
		case <-w.stale:
		case <-time.After(recheck):
		case err = <-broken:
		case <-ctx.Done():
		}

		c.mu.Lock()
		r := w.next
		w.latest, w.next = r, newReading()
		c.mu.Unlock()
		began := time.Now()
		if err == nil {
			r.holders, err = c.readHolders(ctx, name)
		}
		if r.err = err; err != nil {
			c.mu.Lock()
			c.endWatchLocked(name, w)
			w.next.err = err // for one who joined during the read
			close(w.next.done)
			c.mu.Unlock()
		}
		close(r.done)
		outage.Sleep(ctx, readSpacing-time.Since(began))
	}
}

// readHolders waits through an outage, and for an answer that can be true. With a
// node out of reach, RedLock lists every ticket that may have a majority.
func (c *Client) readHolders(ctx context.Context, name string) ([]Entry, error) {
	for retry := c.store.backoff(); ; outage.Sleep(ctx, retry.NextBackOff()) {
		found, err := c.holders(ctx, name)
		conflict := len(found) > 1 && slices.ContainsFunc(found, func(e backend.Entry) bool { return e.Mode == Write || e.Mode != found[0].Mode })
		if !conflict && !errors.Is(err, ErrUnavailable) {
			return c.entries(found), err
		}
	}
}
