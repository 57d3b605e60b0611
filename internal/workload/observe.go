package workload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/outage"
)

// A Sighting is a state that Client.Watch has yielded.
type Sighting struct {
	Worker, Name string
	Client       *dlock.Client
	At           time.Duration
	Holders      []dlock.Entry
}

// Shows reports whether a holder has the token.
func (s Sighting) Shows(token int64) bool {
	return slices.ContainsFunc(s.Holders, func(e dlock.Entry) bool { return e.Token == token })
}

func (s Sighting) String() string {
	var holders []string
	for _, e := range s.Holders {
		holders = append(holders, fmt.Sprintf("%s %d %q", e.Mode, e.Token, e.Label))
	}
	return fmt.Sprintf("%s sees the holders of %s: %v", s.Worker, s.Name, holders)
}

// reopenPause is how often an observer looks for the client that follows a closed one.
const reopenPause = 100 * time.Millisecond

// Observe takes no lock. It watches each name, and reads records at random, until
// ctx ends. An error is a [Violation].
func (w *Worker) Observe(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, name := range w.Mix.Names {
		group.Go(func() error { return w.watch(ctx, name) })
	}
	group.Go(func() error {
		for outage.Sleep(ctx, upTo(w.Rand, w.Mix.Pause)) && ctx.Err() == nil {
			name := w.Mix.Names[w.Rand.IntN(len(w.Mix.Names))]
			if err := w.get(ctx, name); !w.expected(err) {
				return &Violation{Misbehaved, name, w.History.Now(), fmt.Sprintf("%s's Get: %v", w.Name, err)}
			}
		}
		return nil
	})
	return group.Wait()
}

// watch fails on any error but the end of its client or of ctx: no fault may end a Watch.
func (w *Worker) watch(ctx context.Context, name string) error {
	for ; ctx.Err() == nil; outage.Sleep(ctx, reopenPause) {
		client := w.Client.Current()
		for holders, err := range client.Watch(ctx, name) {
			switch {
			case err == nil:
				w.History.update(func() {
					w.History.sightings = append(w.History.sightings, Sighting{w.Name, name, client, w.History.Now(), holders})
				})
			case errors.Is(err, errors.ErrUnsupported):
				return nil
			case ctx.Err() == nil && (w.Client.Open == nil || !errors.Is(err, dlock.ErrClosed)):
				return &Violation{Misbehaved, name, w.History.Now(), fmt.Sprintf("%s's Watch: %v", w.Name, err)}
			}
		}
	}
	return nil
}

// Conclude follows the faults and all other work. It holds each name until every
// observer has seen that, and deletes its record. An error is a [Violation].
func (w *Worker) Conclude(ctx context.Context) error {
	for _, name := range w.Mix.Names {
		err := w.conclude(ctx, name)
		for ctx.Err() == nil && (errors.Is(err, dlock.ErrLost) || errors.Is(err, dlock.ErrUnavailable)) {
			err = w.conclude(ctx, name)
		}
		if err != nil {
			return &Violation{Stalled, name, w.History.Now(), fmt.Sprintf("%s's last turn on %q, after the faults had ended: %v", w.Name, name, err)}
		}
	}
	return nil
}

func (w *Worker) conclude(ctx context.Context, name string) error {
	h, err := w.acquire(ctx, turn{action: Write, name: name, wait: Never})
	if err != nil {
		return err
	}
	defer h.unlock()
	for pause := time.Millisecond; h.lease.Err() == nil; pause = min(2*pause, reopenPause) {
		behind := w.History.behind(name, h.lease.Token())
		if len(behind) == 0 {
			break
		}
		if outage.Sleep(ctx, pause); ctx.Err() != nil {
			return fmt.Errorf("the Watch of %v does not show the holder with token %d", behind, h.lease.Token())
		}
	}
	if err := h.put(ctx, name, put{wait: Never}); err != nil {
		return err
	}
	return w.get(ctx, name)
}

// behind lists the observers whose last sighting of a name lacks the token.
func (h *History) behind(name string, token int64) (workers []string) {
	last := map[string]Sighting{}
	for _, s := range h.Sightings() {
		if s.Name == name {
			last[s.Worker] = s
		}
	}
	for worker, s := range last {
		if !s.Shows(token) {
			workers = append(workers, worker)
		}
	}
	slices.Sort(workers)
	return workers
}
