package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/election"
	"github.com/dlock/dlock/once"
)

// openOnce makes a cycle one call to once.Do, with a new key or with one that has a
// result. It is for one goroutine.
func openOnce(replay bool) opener {
	return func(t *trial) (lockFunc, error) {
		client, err := openClient(t)
		value, calls := make([]byte, 100), 0
		return func(ctx context.Context, key string) (unlockFunc, error) {
			if calls++; !replay {
				key += strconv.Itoa(calls)
			}
			result, err := once.Do(ctx, client, key, func(context.Context, once.Attempt) ([]byte, error) { return value, nil })
			if err == nil && result.Replayed != (replay && calls > 1) {
				err = fmt.Errorf("call %d has Replayed = %v", calls, result.Replayed)
			}
			return func() error { return nil }, err
		}, err
	}
}

const (
	terms     = 40
	termPause = 20 * time.Millisecond // so that each change finds the observers at rest
)

// observe times how soon the last of many observers learns of each new leader. It
// then counts what their client sends while one leader stays.
func observe(t *trial) (sample, error) {
	watcher, err := openClient(t)
	if err != nil {
		return nil, err
	}
	t.dial = t.servers.Dial // the leader's requests are not counted
	candidate, err := openClient(t)
	if err != nil {
		return nil, err
	}

	ctx, fail := context.WithCancelCause(t.ctx)
	var observers sync.WaitGroup
	defer observers.Wait()
	defer fail(nil)
	seen := make(chan string, t.goroutines)
	for range t.goroutines {
		observers.Go(func() { fail(report(ctx, watcher, t.prefix, seen)) })
	}
	allSee := func(value string) error {
		for n := 0; n < t.goroutines; {
			select {
			case got := <-seen:
				if got != value {
					return fmt.Errorf("an observer saw the leader %q, want %q", got, value)
				}
				n++
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		return nil
	}

	var s sample
	var took []float64
	for i := range terms {
		if err := allSee(""); err != nil {
			return nil, err
		}
		time.Sleep(termPause)
		value, began := strconv.Itoa(i), time.Now()
		err := election.Run(ctx, candidate, t.prefix, value, func(context.Context, election.Term) error {
			err := allSee(value)
			if took = append(took, time.Since(began).Seconds()*1000); err == nil && i == terms-1 {
				time.Sleep(termPause)
				s = t.idle()
			}
			return err
		})
		if err != nil || ctx.Err() != nil {
			return nil, errors.Join(err, context.Cause(ctx))
		}
	}
	slices.Sort(took)
	s[learn], s[learnWorst] = median(took), slices.Max(took)
	return s, nil
}

// report sends each leader's value to seen, until it fails.
func report(ctx context.Context, c *dlock.Client, name string, seen chan<- string) error {
	for term, err := range election.Observe(ctx, c, name) {
		if err != nil {
			return err
		}
		select {
		case seen <- term.Value:
		case <-ctx.Done():
		}
	}
	return errors.New("an observation ended with no error")
}
