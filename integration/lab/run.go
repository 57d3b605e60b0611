package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/integration/testbed"
)

// A Plan says what to measure.
type Plan struct {
	// Setups and Faults are lists of IDs with commas between. Empty means all.
	Setups, Faults string
	// Trials is per cell, and Parallel is how many cells run at once.
	Trials, Parallel int
	Progress         io.Writer
}

// latency stands among the faults of a plan for the measurement of [Cost].
const latency = "latency"

// IDs returns what a [Plan] can name.
func IDs() (setupIDs, faultIDs []string) {
	for _, s := range setups {
		setupIDs = append(setupIDs, s.id)
	}
	for _, f := range faults {
		faultIDs = append(faultIDs, f.id)
	}
	return setupIDs, append(faultIDs, latency)
}

// Validate says what is wrong with the plan, without starting anything.
func (p Plan) Validate() error {
	if p.Trials < 1 || p.Parallel < 1 {
		return errors.New("trials and parallel must be at least 1")
	}
	setupIDs, faultIDs := IDs()
	return errors.Join(known("set-up", p.Setups, setupIDs), known("fault", p.Faults, faultIDs))
}

func known(kind, list string, ids []string) error {
	for _, id := range split(list) {
		if !slices.Contains(ids, id) {
			return fmt.Errorf("no %s is called %q: choose from %s", kind, id, strings.Join(ids, ", "))
		}
	}
	return nil
}

func split(list string) []string {
	return strings.Fields(strings.ReplaceAll(strings.ToLower(list), ",", " "))
}

func chosen(list, id string) bool { return len(split(list)) == 0 || slices.Contains(split(list), id) }

// Run measures what the plan names, and replaces those parts of r. After an
// error r has the cells that were finished.
func Run(ctx context.Context, p Plan, r *Results) error {
	if err := p.Validate(); err != nil {
		return err
	}
	bank, err := testbed.Start(ctx, testbed.Spec{Kind: testbed.Redis})
	if err != nil {
		return err
	}
	defer bank.Close()
	books := dialLedger(bank.Nodes[0].Addr)
	defer books.db.Close()
	r.Machine = fmt.Sprintf("%s/%s, %d cores, %s, servers %s", runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(),
		map[bool]string{false: "in containers", true: "as local processes"}[bank.Local])

	// Latency comes first and one set-up at a time, so that nothing else is running.
	for _, s := range setups {
		if chosen(p.Setups, s.id) && chosen(p.Faults, latency) {
			cost, err := measureCost(ctx, s)
			if err != nil {
				return fmt.Errorf("%s: %w", s.id, err)
			}
			r.Costs[s.id] = cost
			fmt.Fprintf(p.Progress, "%-32s median %d µs\n", s.id+"/"+latency, cost.MedianMicros)
		}
	}

	b := &batch{Plan: p, books: books, results: r}
	var beds errgroup.Group
	beds.SetLimit(p.Parallel)
	for _, kind := range []faultKind{onServers, onHolder, onClock} { // the longest first
		for _, s := range setups {
			share := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool {
				return f.kind() != kind || !chosen(p.Faults, f.id) || f.meaningless(s) != ""
			})
			if chosen(p.Setups, s.id) && len(share) > 0 {
				s.spec.FakeTime = kind == onClock // it slows the server, so only here
				beds.Go(func() error { return b.runCells(ctx, s, share) })
			}
		}
	}
	return beds.Wait()
}

// A batch is the cells of one plan.
type batch struct {
	Plan
	books *ledger
	// starting lets one set-up start at a time, or they would starve running trials.
	starting sync.Mutex

	mu      sync.Mutex
	results *Results
}

// runCells runs cells in turn on one set of servers.
func (b *batch) runCells(ctx context.Context, s setup, share []fault) error {
	b.starting.Lock()
	bed, err := testbed.Start(ctx, s.spec)
	b.starting.Unlock()
	if err != nil {
		return fmt.Errorf("%s: %w", s.id, err)
	}
	defer bed.Close()

	for _, f := range share {
		c, err := b.runCell(ctx, s, f, bed)
		if err != nil {
			return fmt.Errorf("%s: %w", key(s, f), err)
		}
		b.mu.Lock()
		b.results.Cells[key(s, f)] = c
		fmt.Fprintf(b.Progress, "%-32s %s; %d discarded\n", key(s, f), c.sentence(), len(c.Discarded))
		b.mu.Unlock()
	}
	return nil
}

// runCell gives each trial its own workers, lock, account and injection.
func (b *batch) runCell(ctx context.Context, s setup, f fault, bed *testbed.Setup) (Cell, error) {
	c := Cell{Date: time.Now().UTC().Format(time.DateOnly), Wanted: b.Trials}
	for len(c.Trials) < b.Trials && len(c.Discarded) < b.Trials+5 && c.NotInjected == "" {
		t := &trial{name: rand.Text(), setup: s, bed: bed, target: bed.Nodes[0]}
		record, err := t.run(ctx, f, b.books)
		switch {
		case ctx.Err() != nil:
			return c, ctx.Err()
		case errors.Is(err, errors.ErrUnsupported):
			c.NotInjected = strings.TrimSuffix(err.Error(), ": "+errors.ErrUnsupported.Error())
		case err == nil || record.Events.overlap().length() > 0: // two holders count, however they came about
			c.Trials = append(c.Trials, record)
		default:
			c.Discarded = append(c.Discarded, err.Error())
		}
		if err := t.repair(ctx); err != nil {
			return c, err
		}
	}
	return c, nil
}

// samples is how many locks [measureCost] times, after as many to warm up.
const samples = 1000

func measureCost(ctx context.Context, s setup) (Cost, error) {
	bed, err := testbed.Start(ctx, s.spec)
	if err != nil {
		return Cost{}, err
	}
	defer bed.Close()
	client, err := dlock.Open(ctx, s.url(bed), dlock.WithDialer(bed.Dial))
	if err != nil {
		return Cost{}, err
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	var took []int64
	for range 2 * samples {
		start := now()
		held, err := client.Mutex(latency).Lock(ctx)
		if err != nil {
			return Cost{}, err
		}
		took = append(took, now()-start)
		if err := held.Unlock(); err != nil {
			return Cost{}, err
		}
	}
	took = slices.Sorted(slices.Values(took[samples:]))
	return Cost{
		Version: bed.Version, Servers: len(bed.Nodes), Sentinels: len(bed.Sentinels), Declares: client.Guarantees().String(),
		MedianMicros: took[samples/2], P99Micros: took[samples*99/100],
	}, nil
}
