package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// A session is a client, and the settings in force for it.
type session struct {
	*dlock.Client
	info backend.Info
}

// connect is dlock.Open, but keeps the TTL and the grace period that it hides.
func connect(ctx context.Context, u *backend.URL, opts ...dlock.Option) (*session, error) {
	b, err := outage.Open(ctx, u.Open)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", u, err)
	}
	s := &session{info: b.Info()}
	if s.Client, err = dlock.New(b, opts...); err != nil {
		return nil, err
	}
	return s, nil
}

// connectBy is connect, but goes on through an outage until the deadline, if that
// is the later. It tells retrying of each failure that it goes on after.
func connectBy(ctx context.Context, deadline time.Time, retrying func(error), u *backend.URL, opts ...dlock.Option) (*session, error) {
	s, err := connect(ctx, u, opts...)
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	for errors.Is(err, dlock.ErrUnavailable) && ctx.Err() == nil {
		retrying(err)
		earlier := err
		if s, err = connect(ctx, u, opts...); ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = earlier // the deadline is not the cause
		}
	}
	return s, err
}

// A throttle lets the first of a run of errors through, and then fewer and fewer,
// so that a wait of days fills no log. It goes by time and not by text, since
// the text of one cause can differ each time.
type throttle struct {
	mu    sync.Mutex
	next  time.Time
	pause time.Duration
}

func (t *throttle) allow() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Now().Before(t.next) {
		return false
	}
	t.pause = min(max(2*t.pause, 10*time.Second), 10*time.Minute)
	t.next = time.Now().Add(t.pause)
	return true
}
