package redisnode

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/internal/outage"
)

// rerouteEvery is how often a watch looks whether its name has another master. That
// takes no request.
const rerouteEvery = 250 * time.Millisecond

// watches are those on one master. They share a subscription, which exists only
// while there are any, since it makes the script publish every change of holders.
type watches struct {
	mu        sync.Mutex
	byChannel map[string]map[*watch]struct{}
	feed      *feed // nil while there are none
}

type watch struct{ changed func() }

// A feed is the goroutine that keeps the subscription.
type feed struct {
	stop    context.CancelFunc
	touched map[string]struct{} // channels that have gained or lost a watch; watches.mu guards it
	due     chan struct{}       // full if there are any
}

// Watch is [backend.Watcher.Watch] on one Redis. It follows the name from master to
// master, and returns only when ctx ends or the node is closed. A user without the
// rights to pub/sub gets no call of changed.
func (n *Node) Watch(ctx context.Context, name string, changed func()) error {
	var master *server
	leave := func() {}
	defer func() { leave() }()
	interval := rerouteEvery
	if _, stays := n.topology.(fixed); stays {
		interval = time.Hour
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()
	for {
		if now, err := n.route(ctx, Op{Name: name}); err == nil && now != master {
			leave()
			master, leave = now, now.addWatch(n.keys.watchChannel()+":"+n.keys.plain(name), &watch{changed})
		}
		if !outage.Sleep(ctx, interval) {
			return ctx.Err()
		}
	}
}

func (s *server) addWatch(channel string, w *watch) (remove func()) {
	ws := &s.watches
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.feed == nil {
		ctx, stop := context.WithCancel(s.life)
		ws.byChannel = map[string]map[*watch]struct{}{}
		ws.feed = &feed{stop: stop, touched: map[string]struct{}{}, due: make(chan struct{}, 1)}
		go s.keepFeed(ctx, ws.feed)
	}
	if ws.byChannel[channel] == nil {
		ws.byChannel[channel] = map[*watch]struct{}{}
	}
	ws.byChannel[channel][w] = struct{}{}
	ws.feed.touchLocked(channel)

	return func() {
		ws.mu.Lock()
		defer ws.mu.Unlock()
		if delete(ws.byChannel[channel], w); len(ws.byChannel[channel]) == 0 {
			delete(ws.byChannel, channel)
			ws.feed.touchLocked(channel)
		}
		if len(ws.byChannel) == 0 {
			ws.feed.stop()
			ws.feed = nil
		}
	}
}

func (f *feed) touchLocked(channel string) {
	f.touched[channel] = struct{}{}
	select {
	case f.due <- struct{}{}:
	default:
	}
}

// takeTouched sorts the touched channels by whether they have a watch now.
func (ws *watches) takeTouched(f *feed) (wanted, unwanted []string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for channel := range f.touched {
		if ws.byChannel[channel] != nil {
			wanted = append(wanted, channel)
		} else {
			unwanted = append(unwanted, channel)
		}
	}
	clear(f.touched)
	return wanted, unwanted
}

func (ws *watches) touchAll(f *feed) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for channel := range ws.byChannel {
		f.touchLocked(channel)
	}
}

func (ws *watches) notify(channel string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for w := range ws.byChannel[channel] {
		w.changed()
	}
}

func (s *server) keepFeed(ctx context.Context, f *feed) {
	for retry := outage.Backoff(s.cfg.TTL); ; {
		heard, err := s.runFeed(ctx, f)
		if heard {
			retry.Reset()
		}
		if !outage.Sleep(ctx, s.pauseAfter(err, retry)) {
			return
		}
	}
}

// runFeed lasts as long as one connection, and reports whether anything came on it.
// The server confirms each channel, again too, and that is a watch's first notice.
func (s *server) runFeed(ctx context.Context, f *feed) (heard bool, err error) {
	sub, err := s.openSubscription(s.master, s.keys.watchChannel())
	if err != nil {
		return false, err
	}
	ctx, fail := context.WithCancelCause(ctx)
	var receiver sync.WaitGroup
	receiver.Go(func() {
		var err error
		heard, err = s.receiveChanges(sub)
		fail(err)
	})

	s.watches.touchAll(f)
	for err = resubscribe(sub, []string{s.feedChannel()}, nil); err == nil; {
		select {
		case <-f.due:
			wanted, unwanted := s.watches.takeTouched(f)
			err = resubscribe(sub, wanted, unwanted)
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	_ = sub.Close() // ends the receiver
	receiver.Wait()
	return heard, err
}

// resubscribe reports a broken connection at once. As in receive, an ended context
// stops only the dial that go-redis would make.
func resubscribe(sub *redis.PubSub, wanted, unwanted []string) (err error) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	if wanted != nil {
		err = sub.Subscribe(ctx, wanted...)
	}
	if unwanted != nil && err == nil {
		err = sub.Unsubscribe(ctx, unwanted...)
	}
	return err
}

// feedChannel is where this client tests its subscription.
func (s *server) feedChannel() string { return s.keys.watchChannel() + "-" + s.cfg.client }

func (s *server) receiveChanges(sub *redis.PubSub) (heard bool, err error) {
	for probing := false; ; {
		received, err := receive(sub, s.cfg.timeout())
		if timedOut(err) && !probing {
			// As in subscribe, a PING would not show that this is a former master.
			probing = true
			if err = s.client().Publish(s.life, s.feedChannel(), "").Err(); err == nil {
				continue
			}
		}
		if err != nil {
			return heard, err
		}
		heard, probing = true, false
		switch m := received.(type) {
		case *redis.Subscription:
			s.watches.notify(m.Channel)
		case *redis.Message:
			s.watches.notify(m.Channel)
		}
	}
}
