package redisnode

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/internal/outage"
)

// A Listener hears what the script publishes to this client. Its methods must not block.
type Listener interface {
	// Granted says that the ticket of that ID has been granted the lock.
	Granted(id string, token int64)
	// Look says that the ticket of that ID should ask again.
	Look(id string)
	// Missed says that messages may have been lost, so every waiter should ask again.
	Missed()
}

// listen subscribes on this master, where the grants of its keys are published.
// A Cluster would pass them on to any node, but that one could be down.
func (s *server) listen() {
	for retry := outage.Backoff(s.cfg.TTL); ; {
		err := s.subscribe()
		closed := errors.Is(err, redis.ErrClosed)
		if s.listening.Swap(false) || closed {
			retry.Reset()
			s.review.doubt()
			s.listener.Missed() // and the replies will then tell the waiters to poll
		}
		if closed || !outage.Sleep(s.life, s.pauseAfter(err, retry)) {
			return
		}
	}
}

// pauseAfter is the time between a subscription that ended with err and the next.
// Rights are seldom granted from one moment to the next, but a password can be.
func (s *server) pauseAfter(err error, retry backoff.BackOff) time.Duration {
	if _, refused := errors.AsType[redis.Error](err); refused && !isOutage(err) && !outage.IsBadLogin(classify(err)) {
		return s.cfg.TTL
	}
	return retry.NextBackOff()
}

func (s *server) subscribe() error {
	channel := s.keys.channel() + s.cfg.client
	sub, err := s.openSubscription(s.master, channel)
	if err != nil {
		return err
	}
	defer sub.Close()
	defer context.AfterFunc(s.life, func() { _ = sub.Close() })() // ends a Receive

	for probing := false; ; {
		wait := max(s.cfg.TTL/6, 100*time.Millisecond)
		if !s.listening.Load() {
			wait = s.cfg.timeout()
		}
		received, err := receive(sub, wait)
		if timedOut(err) && !probing {
			// A PING would not show that this is a former master, where no grant is published.
			probing = true
			if err = s.client().Publish(s.life, channel, "").Err(); err == nil {
				continue
			}
		}
		if err != nil {
			return err
		}
		probing = false
		switch m := received.(type) {
		case *redis.Subscription:
			s.listening.Store(true)
			s.listener.Missed()
		case *redis.Message:
			id, news, _ := strings.Cut(m.Payload, " ")
			if token, err := strconv.ParseInt(news, 10, 64); err == nil {
				s.listener.Granted(id, token)
			} else {
				s.listener.Look(id)
			}
		}
	}
}

// openSubscription bounds the dial, which go-redis does not do for a subscription.
func (n *Node) openSubscription(client *redis.Client, channel string) (*redis.PubSub, error) {
	ctx, cancel := context.WithTimeout(n.life, 3*n.cfg.timeout())
	defer cancel()
	sub := client.Subscribe(ctx)
	if err := sub.Subscribe(ctx, channel); err != nil {
		_ = sub.Close() // it has no connection left to fail on
		return nil, err
	}
	return sub, nil
}

// receive reports a broken connection at once. go-redis would first dial again, and
// waiters would count on messages meanwhile. An ended context stops only that dial.
func receive(sub *redis.PubSub, wait time.Duration) (any, error) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	return sub.ReceiveTimeout(ended, wait)
}
