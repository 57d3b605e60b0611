package dlock

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/internal/ability"
	"github.com/dlock/dlock/internal/merge"
	"github.com/dlock/dlock/internal/outage"
	"github.com/dlock/dlock/internal/warm"
)

// answerTime is what a reachable server gets to answer a call that must end by itself.
const answerTime = time.Second

// A store is the only way from an open client to its backend. It has the time
// limit of each request, the abilities that a backend may lack, and the mapping
// of its errors. It knows nothing of leases, and never takes Client.mu.
//
// This file has the requests of a ticket's life, which make one attempt each.
// Those in store_optional.go retry by themselves.
type store struct {
	// attach sets these once. They are read only after Client.opened has closed.
	backend backend.Backend
	async   ability.Async // the same, if it is one
	prompt  bool          // it is an ability.Prompt
	ttl     time.Duration

	rotating bool // the credentials can change
	events   *eventQueue
	tasks    tasks

	// What each lock and unlock would otherwise allocate. The pools are the client's
	// own because a channel or a timer cannot leave its testing/synctest bubble.
	requests, timers sync.Pool

	accepting, connected context.Context // end when Close begins, and when it lets go of the backend
	refuse, disconnect   context.CancelFunc

	// Each kind of request has its own gate, so that a crowd of one kind delays no other.
	newcomers gate // a call's first request for a name
	returning gate // the next, after a wake-up
	retrying  gate // the next, after a failure
	removing  gate
}

func newStore(events *eventQueue, rotating bool) *store {
	s := &store{events: events, rotating: rotating}
	s.accepting, s.refuse = context.WithCancel(context.Background())
	s.connected, s.disconnect = context.WithCancel(context.Background())
	s.requests.New = func() any { return &request{answered: make(chan struct{}, 1)} }
	s.timers.New = func() any { return time.NewTimer(answerTime) }
	s.tasks.pool = warm.New(s.accepting.Done())
	return s
}

func (s *store) attach(b backend.Backend, ttl time.Duration) {
	s.backend, s.ttl = b, ttl
	s.async, _ = b.(ability.Async)
	_, s.prompt = b.(ability.Prompt)
}

func (s *store) close() (err error) {
	s.tasks.drain() // removals get their chance
	s.disconnect()
	if s.backend != nil {
		err = s.backend.Close()
	}
	s.tasks.drain()
	s.events.close()
	return err
}

// interrupted returns the error for a call that must stop, or nil.
func (s *store) interrupted(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if s.accepting.Err() != nil {
		return ErrClosed
	}
	return nil
}

// classify takes a refused login for an outage if the credentials can change: in
// a rotation, the server may have the new password before the client does.
func (s *store) classify(err error) error {
	if err != nil && s.rotating && outage.IsBadLogin(err) {
		return refusedLogin(err.Error())
	}
	return err
}

func (s *store) info() backend.Info { return s.backend.Info() }

func (s *store) backoff() *backoff.ExponentialBackOff { return outage.Backoff(s.ttl) }

// requestTime is the limit of a request that follows the given number of
// failures. It starts short, to get off a dead connection, and grows up to the
// TTL, so that a slow network is slow and not an outage without end.
func (s *store) requestTime(failures int) time.Duration {
	first := max(s.ttl/6, answerTime)
	return min(first<<min(failures, 3), max(s.ttl, first), outage.Limit)
}

// The methods that begin a request give its outcome to an Answerer, perhaps before
// they return. The error has yet to be classified.

// beginEnqueue takes no caller's context: a request that is cut short has an unknown
// outcome, and could land after its own clean-up.
func (s *store) beginEnqueue(t *backend.Ticket, try bool, u merge.Urgency, failures int, to ability.Answerer) {
	limit := s.requestTime(failures)
	if s.async != nil {
		s.async.BeginEnqueue(t, try, u, limit, to)
		return
	}
	s.tasks.run(func() {
		ctx, cancel := context.WithTimeout(s.connected, limit)
		defer cancel()
		to.Answer(s.backend.Enqueue(ctx, *t, try))
	})
}

func (s *store) beginWait(ctx context.Context, t *backend.Ticket, to ability.Answerer) {
	s.tasks.run(func() { to.Answer(s.wait(ctx, t)) })
}

// wait takes the end of ctx for a wake-up, not for a failure.
func (s *store) wait(ctx context.Context, t *backend.Ticket) (backend.State, error) {
	state, err := s.backend.Wait(ctx, *t)
	if err != nil {
		state = backend.State{}
		if ctx.Err() != nil {
			err = nil
		}
	}
	return state, err
}

func (s *store) beginRenew(t *backend.Ticket, failures int, to ability.Answerer) {
	s.tasks.run(func() {
		states, err := s.renew([]backend.Ticket{*t}, s.requestTime(failures))
		to.Answer(states[0], err)
	})
}

// renew returns a state for every ticket, and an error if any is Unknown.
func (s *store) renew(tickets []backend.Ticket, limit time.Duration) ([]backend.State, error) {
	ctx, cancel := context.WithTimeout(s.accepting, limit)
	defer cancel()
	states, err := s.backend.Renew(ctx, tickets)
	err = s.classify(err)
	states = append(states, make([]backend.State, max(len(tickets)-len(states), 0))...)
	for _, state := range states[:len(tickets)] {
		if state.Status == backend.Unknown {
			return states, cmp.Or(err, errNoAnswer)
		}
	}
	return states, err
}

func (s *store) remove(t backend.Ticket) (backend.Status, error) {
	ctx, cancel := context.WithTimeout(s.connected, s.requestTime(0))
	defer cancel()
	status, err := s.backend.Remove(ctx, t)
	return status, s.classify(err)
}
