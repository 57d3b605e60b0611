package dlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/outage"
)

func unsupported(what string) error {
	return fmt.Errorf("dlock: %w: this backend has no %s", errors.ErrUnsupported, what)
}

func (s *store) checkSemaphores() error {
	if !s.info().Semaphores {
		return unsupported("semaphores")
	}
	return nil
}

func (s *store) checkDowngrade() error {
	if _, ok := s.backend.(backend.Downgrader); !ok {
		return unsupported("Downgrade")
	}
	return nil
}

// downgrade follows checkDowngrade.
func (s *store) downgrade(ctx context.Context, t backend.Ticket) (backend.Status, error) {
	return ask(ctx, s, t.Name, func(ctx context.Context) (backend.Status, error) {
		return s.backend.(backend.Downgrader).Downgrade(ctx, t)
	})
}

func (s *store) inspector() (backend.Inspector, error) {
	inspector, ok := s.backend.(backend.Inspector)
	if !ok {
		return nil, unsupported("inspection")
	}
	return inspector, nil
}

func (s *store) queue(ctx context.Context, name string) ([]backend.Entry, error) {
	inspector, err := s.inspector()
	if err != nil {
		return nil, err
	}
	return ask(ctx, s, name, func(ctx context.Context) ([]backend.Entry, error) { return inspector.Queue(ctx, name) })
}

func (s *store) revoke(ctx context.Context, entries []backend.Entry) error {
	return s.alter(ctx, entries, backend.Inspector.Revoke)
}

func (s *store) evict(ctx context.Context, entries []backend.Entry) error {
	return s.alter(ctx, entries, backend.Inspector.Evict)
}

func (s *store) alter(ctx context.Context, entries []backend.Entry, method func(backend.Inspector, context.Context, backend.Entry) error) error {
	inspector, err := s.inspector()
	if err != nil {
		return err
	}
	return sideBySide(entries, func(e backend.Entry) error {
		_, err := ask(ctx, s, e.Name, func(ctx context.Context) (struct{}, error) { return struct{}{}, method(inspector, ctx, e) })
		return err
	})
}

func (s *store) recorder() (backend.Recorder, error) {
	recorder, ok := s.backend.(backend.Recorder)
	if !ok {
		return nil, unsupported("records")
	}
	return recorder, nil
}

func (s *store) put(ctx context.Context, t backend.Ticket, r backend.Record, keep time.Duration) (backend.Status, error) {
	recorder, err := s.recorder()
	if err != nil {
		return backend.Unknown, err
	}
	return ask(ctx, s, t.Name, func(ctx context.Context) (backend.Status, error) {
		status, err := recorder.Put(ctx, t, r, keep)
		if err == nil && status == backend.Unknown {
			err = errNoAnswer
		}
		return status, err
	})
}

func (s *store) get(ctx context.Context, name string) (backend.Record, error) {
	recorder, err := s.recorder()
	if err != nil {
		return backend.Record{}, err
	}
	return ask(ctx, s, name, func(ctx context.Context) (backend.Record, error) { return recorder.Get(ctx, name) })
}

func (s *store) checkWatch() error {
	if _, ok := s.backend.(backend.Watcher); !ok {
		return unsupported("Watch")
	}
	_, err := s.inspector()
	return err
}

// watch follows checkWatch. It returns nil when ctx ends, or an error that
// retrying cannot cure.
func (s *store) watch(ctx context.Context, name string, changed func()) error {
	var reported reports
	for retry, start := s.backoff(), time.Now(); ctx.Err() == nil; outage.Sleep(ctx, retry.NextBackOff()) {
		err := s.classify(s.backend.(backend.Watcher).Watch(ctx, name, changed))
		switch {
		case err == nil || ctx.Err() != nil:
		case backend.IsPermanent(err):
			return outage.Explain(ctx, err)
		default:
			s.events.retry(ctx, &reported, Event{Names: []string{name}, Start: start, Err: err})
		}
	}
	return nil
}

// ping returns [errors.ErrUnsupported] if the backend has no check of its own.
func (s *store) ping(ctx context.Context, deadline time.Time) error {
	pinger, ok := s.backend.(backend.Pinger)
	if !ok {
		return errors.ErrUnsupported
	}
	_, err := askFor(ctx, s, time.Until(deadline), nil, func(ctx context.Context) (struct{}, error) { return struct{}{}, pinger.Ping(ctx) })
	return err
}

// names calls yield for each name until it returns false. A listing cannot be
// resumed, so after a failure it starts again, until it has got no further for
// outage.Limit.
func (s *store) names(ctx context.Context, yield func(string) bool) error {
	inspector, err := s.inspector()
	if err != nil {
		return err
	}
	var reported reports
	furthest, since := 0, time.Now()
	for retry := s.backoff(); s.interrupted(ctx) == nil; outage.Sleep(ctx, retry.NextBackOff()) {
		seen := 0
		err = nil
		for name, failed := range inspector.Names(ctx) {
			if stop := s.interrupted(ctx); stop != nil {
				return stop
			}
			if err = s.classify(failed); err != nil || !yield(name) {
				break
			}
			if seen++; seen > furthest {
				furthest, since = seen, time.Now()
			}
		}
		if err == nil {
			return nil
		}
		if backend.IsPermanent(err) || time.Since(since) >= outage.Limit {
			return outage.Explain(ctx, err)
		}
		s.events.retry(ctx, &reported, Event{Start: since, Err: err})
	}
	return s.interrupted(ctx)
}

// ask retries an idempotent request about name for up to outage.Limit.
func ask[T any](ctx context.Context, s *store, name string, request func(context.Context) (T, error)) (T, error) {
	return askFor(ctx, s, outage.Limit, []string{name}, request)
}

// askFor makes the requests on another goroutine, because a backend may be slow
// to notice a cancellation.
func askFor[T any](ctx context.Context, s *store, limit time.Duration, names []string, request func(context.Context) (T, error)) (T, error) {
	var none T
	if err := s.interrupted(ctx); err != nil {
		return none, err
	}
	bounded, cancel := context.WithTimeout(s.accepting, limit)
	defer cancel()
	var failure lastFailure
	answer := make(chan T, 1)
	s.tasks.run(func() {
		var reported reports
		for retry, start := s.backoff(), time.Now(); bounded.Err() == nil; outage.Sleep(bounded, retry.NextBackOff()) {
			attempt, stop := context.WithTimeout(bounded, outage.Limit/2)
			result, err := request(attempt)
			stop()
			switch err = s.classify(err); {
			case err == nil:
				answer <- result
				return
			case backend.IsPermanent(err):
				failure.note(err)
				cancel()
			case bounded.Err() == nil: // an attempt that was cut short says less than the one before it
				failure.note(err)
				s.events.retry(ctx, &reported, Event{Names: names, Start: start, Err: err})
			}
		}
	})
	select {
	case result := <-answer:
		return result, nil
	case <-ctx.Done():
	case <-bounded.Done():
	}
	if s.accepting.Err() != nil {
		return none, ErrClosed
	}
	return none, explain(ctx, failure.last())
}
