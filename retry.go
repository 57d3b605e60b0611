package dlock

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

// request returns the context for one attempt. It is not the caller's, because
// a request that is cut short has an unknown outcome.
func (c *Client) request() (context.Context, context.CancelFunc) {
	return context.WithTimeout(c.connected, min(max(c.ttl/6, answerTime), outage.Limit))
}

func (c *Client) backoff() *backoff.ExponentialBackOff { return outage.Backoff(c.ttl) }

// ask retries an idempotent call for up to outage.Limit.
func ask[T any](ctx context.Context, c *Client, call func(context.Context) (T, error)) (T, error) {
	var none T
	if err := c.interrupted(ctx); err != nil {
		return none, err
	}
	bounded, cancel := context.WithTimeout(c.accepting, outage.Limit)
	defer cancel()
	var failure lastFailure
	answer := make(chan T, 1)
	c.tasks.run(func() {
		for retry := c.backoff(); bounded.Err() == nil; outage.Sleep(bounded, retry.NextBackOff()) {
			attempt, stop := context.WithTimeout(bounded, outage.Limit/2)
			result, err := call(attempt)
			stop()
			if err == nil {
				answer <- result
				return
			}
			if failure.note(err); backend.IsPermanent(err) {
				cancel()
			}
		}
	})
	select {
	case result := <-answer:
		return result, nil
	case <-ctx.Done():
	case <-bounded.Done():
	}
	if c.accepting.Err() != nil {
		return none, ErrClosed
	}
	return none, failure.explain(ctx)
}

// at fires at t, or never if t is zero.
func at(t time.Time) <-chan time.Time {
	if t.IsZero() {
		return nil
	}
	return time.After(time.Until(t))
}
