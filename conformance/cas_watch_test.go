package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"net/url"
	"slices"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// Watch follows the version of a queue. Each request starts from the last that it
// has seen, so no change falls between two.
func (c *casClient) Watch(ctx context.Context, name string, changed func()) error {
	switch c.flaw {
	case watchEscapesNames:
		name = url.PathEscape(name)
	case watchLeaks:
		go func() { <-c.life.Done() }()
	case watchAnnouncesEarly:
		changed()
	}
	var last *casQueue
	var notified time.Time
	for {
		q, err := c.read(ctx, name)
		if err == nil && !c.overlooks(last, q, notified) {
			changed()
			notified = time.Now()
		}
		watch := casRequest{Op: "watch", Key: *c.settings.Prefix + name, casRecord: casRecord{Version: q.version, Expires: never}}
		if last = q; c.flaw == watchPolls {
			watch.Expires = q.now + int64(poll)
		}
		var reply casReply
		if err == nil {
			reply, err = c.ask(ctx, watch)
		}
		if reply.Cancelled {
			err = errors.New("the server ended the watch")
		}
		if err != nil && c.flaw == watchDiesQuietly {
			<-ctx.Done()
		}
		if err != nil {
			return err
		}
	}
}

// overlooks reports whether a flaw keeps a change from being notified.
func (c *casClient) overlooks(last, q *casQueue, notified time.Time) bool {
	if last == nil {
		return c.flaw == watchAnnouncesEarly
	}
	switch c.flaw {
	case watchMissesReleases:
		return len(q.entries) == 0
	case watchComparesIDs:
		return slices.EqualFunc(last.entries, q.entries, func(a, b casEntry) bool { return a.ticket.ID == b.ticket.ID })
	case watchThrottles:
		return time.Since(notified) < settle/2
	}
	return false
}

// Ping writes a key that nobody else uses, and that has expired at once.
func (c *casClient) Ping(ctx context.Context) error {
	write := casRequest{Op: "put", Key: *c.settings.Prefix + "ping-" + rand.Text(), casRecord: casRecord{Value: []byte("[]")}}
	switch c.flaw {
	case pingAsksNothing:
		return nil
	case pingLeavesAKey:
		write.Expires = never
	case pingNeedsEveryServer:
		return c.askOnly(ctx, c.url.Hosts[0], write)
	case pingsShareAName:
		t := newTicket(backend.Write)
		t.Name = "ping"
		state, err := c.Enqueue(ctx, t, true)
		if outage.Sleep(ctx, poll); err == nil && state.Status != backend.Held {
			err = backend.Permanent(errors.New("the ping's name is taken"))
		}
		_, failed := c.Remove(ctx, t)
		return errors.Join(err, failed)
	}
	_, err := c.ask(ctx, write)
	return err
}
