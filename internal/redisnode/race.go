package redisnode

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dlock/dlock/backend"
)

// headStart is how long one server gets to answer before the next is asked too.
const headStart = 100 * time.Millisecond

// race returns the first success among servers of which any will do. Its error is
// permanent only if every one's is. It returns when ctx ends even if ask does not.
func race[S, T any](ctx context.Context, servers []S, ask func(context.Context, S) (T, error)) (none T, failure error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, failures := make(chan T, len(servers)), make(chan error, len(servers))
	var lasting []error
	for asked, failed := 0, 0; failed < len(servers); {
		var next <-chan time.Time
		if asked < len(servers) {
			go func(server S) {
				if result, err := ask(ctx, server); err != nil {
					failures <- classify(err)
				} else {
					results <- result
				}
			}(servers[asked])
			asked, next = asked+1, time.After(headStart)
		}
		select {
		case result := <-results:
			return result, nil
		case err := <-failures:
			if failed++; backend.IsPermanent(err) {
				lasting = append(lasting, err)
			}
			failure = errors.Join(failure, errors.New(err.Error()))
		case <-next:
		case <-ctx.Done():
			return none, errors.Join(failure, fmt.Errorf("redis: no answer: %w", ctx.Err()))
		}
	}
	if failure != nil && len(lasting) == len(servers) {
		return none, Summarize(failure.Error(), lasting)
	}
	return none, failure
}

// promptly returns when ctx ends even if fn does not, as go-redis ignores
// cancellation. Its own time-outs end fn later.
func promptly[T any](ctx context.Context, fn func() (T, error)) (T, error) {
	return race(ctx, []struct{}{{}}, func(context.Context, struct{}) (T, error) { return fn() })
}
