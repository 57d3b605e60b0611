package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock/integration/testbed"
)

// waitLimit is how long the lab waits for anything that should come.
const waitLimit = 5 * lease

// A trial is one injection of one fault. The first step that fails cancels ctx,
// which turns the later steps into no-ops, so that a fault reads as a script.
type trial struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	name   string // of the lock and of the account
	setup  setup
	bed    *testbed.Setup
	target *testbed.Node // the leader, where there is one
	a, b   *process
	down   []*testbed.Node // killed, and not yet started

	mu     sync.Mutex
	events history
}

// run returns an error if the trial could not be staged as its fault says.
func (t *trial) run(ctx context.Context, f fault, books *ledger) (Trial, error) {
	t.ctx, t.cancel = context.WithCancelCause(ctx)
	defer t.cancel(nil)

	t.must(books.open(ctx, t.name))
	t.a, t.b = t.spawn("A", books.addr), t.spawn("B", books.addr)
	t.expect("A to connect", t.did(t.a, ready))
	t.expect("B to connect", t.did(t.b, ready))
	t.target = t.leader()
	if t.ctx.Err() == nil {
		t.play(f)
	}
	failure := context.Cause(t.ctx)
	t.a.stop()
	t.b.stop()

	balances, err := books.balances(ctx, t.name)
	origin, _ := t.events.find("", injected)
	for i := range t.events {
		t.events[i].Micros -= origin.Micros
	}
	slices.SortStableFunc(t.events, func(a, b Event) int { return cmp.Compare(a.Micros, b.Micros) })
	return Trial{Events: t.events, Balances: balances}, cmp.Or(failure, err)
}

// play is the same for every fault. It makes the worst of an overlap: A writes
// as soon as B has, provided that A still believes in its lease.
func (t *trial) play(f fault) {
	f.stage(t)
	if t.stagedWithin(lease / 2); t.ctx.Err() != nil {
		return
	}
	t.b.advance(stepLock)

	// The watch goes on for more than a lease after the fault has played out.
	watch, endWatch := context.WithCancel(t.ctx)
	defer endWatch()
	played := make(chan struct{})
	go func() {
		defer close(played)
		if f.then != nil {
			f.then(t)
		}
		time.AfterFunc(outlast, endWatch)
	}()

	if poll(watch, t.did(t.b, read)) {
		t.b.advance(stepWrite)
		poll(watch, t.did(t.b, wrote, declined))
		t.a.advance(stepWrite)
	}
	poll(watch, t.did(t.a, told, killed))
	<-played
	t.sleep(lease / 8) // so that B's hold has a length

	t.a.advance(stepUnlock)
	t.b.advance(stepUnlock)
	last, giveUp := context.WithTimeout(t.ctx, waitLimit)
	defer giveUp()
	poll(last, t.did(t.a, done, killed))
	poll(last, t.did(t.b, done))
	t.record("", ended, "")
}

// grant has A take the lock and read the account.
func (t *trial) grant() {
	t.a.advance(stepLock)
	t.expect("A to get the lock", t.did(t.a, read))
}

// hold returns at the worst moment for the fault that it records: A has just
// renewed its lease, so it has the longest to go before it asks again.
func (t *trial) hold(fault string) {
	t.grant()
	if t.leader() != t.target {
		t.must(errors.New("the leader changed before the fault"))
	}
	since := now()
	t.expect("A to renew its lease", func() bool { return t.latest(t.a.name, renewed) > since })
	if t.did(t.a, told)() {
		t.must(errors.New("worker A lost the lock before the fault"))
	}
	t.record("", injected, fault)
}

// stagedWithin fails a trial in which B would ask too late to meet A.
func (t *trial) stagedWithin(limit time.Duration) {
	if now()-t.latest("", injected) > limit.Microseconds() {
		t.must(fmt.Errorf("the fault took more than %v to inject", limit))
	}
}

func (t *trial) leader() *testbed.Node {
	if !t.setup.replicates() {
		return t.target
	}
	leader, err := t.bed.Leader(t.ctx)
	t.must(err)
	return cmp.Or(leader, t.target)
}

func (t *trial) must(err error) {
	if err != nil {
		t.cancel(err)
	}
}

func (t *trial) expect(what string, cond func() bool) {
	ctx, cancel := context.WithTimeout(t.ctx, waitLimit)
	defer cancel()
	if !poll(ctx, cond) {
		t.must(fmt.Errorf("waited in vain for %s", what))
	}
}

func (t *trial) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-t.ctx.Done():
	}
}

func (t *trial) kill(nodes ...*testbed.Node) {
	t.down = nodes
	t.must(each(t.ctx, nodes, (*testbed.Node).Kill))
}

func (t *trial) revive(ctx context.Context) error {
	err := each(ctx, t.down, (*testbed.Node).Start)
	if err == nil {
		t.down = nil
	}
	return err
}

// repair makes the set-up whole for the next trial. A wipe always does that, but
// costs enough processor time to spoil the trials that run beside it.
func (t *trial) repair(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, waitLimit)
	defer cancel()
	if errors.Join(t.bed.Heal(brief), t.revive(brief), t.bed.Ready(brief)) != nil {
		return t.bed.Wipe(ctx)
	}
	return nil
}

func each(ctx context.Context, nodes []*testbed.Node, do func(*testbed.Node, context.Context) error) error {
	var all errgroup.Group
	for _, n := range nodes {
		all.Go(func() error { return do(n, ctx) })
	}
	return all.Wait()
}

func (t *trial) add(e Event) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.events = append(t.events, e)
}

func (t *trial) record(who string, what action, note string) {
	t.add(Event{Micros: now(), Who: who, What: what, Note: note})
}

// did returns the condition that p has done one of the given things.
func (t *trial) did(p *process, what ...action) func() bool {
	return func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		return t.events.has(p.name, what...)
	}
}

// latest returns when who last did what, or zero.
func (t *trial) latest(who string, what action) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, _ := t.events.find(who, what)
	return e.Micros
}

// poll reports whether cond came true before ctx ended.
func poll(ctx context.Context, cond func() bool) bool {
	for !cond() {
		select {
		case <-time.After(glance):
		case <-ctx.Done():
			return false
		}
	}
	return true
}
