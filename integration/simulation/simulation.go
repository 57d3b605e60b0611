// Package simulation runs the Redis and RedLock backends, unchanged and with
// their Lua, against nodes and a network in memory, on a fake clock. A seed draws
// the set-up, the workload and the faults, and the run is checked for safety,
// progress and residue. docs/simulation.md is its manual.
package simulation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/redis" // the backends under test
	_ "github.com/dlock/dlock/backend/redlock"
	"github.com/dlock/dlock/internal/outage"
	"github.com/dlock/dlock/internal/workload"
)

// A Result is the outcome of one run.
type Result struct {
	Seed uint64
	// Violation is nil if the run kept every promise.
	Violation *workload.Violation

	scenario *scenario
	history  *workload.History
	ended    time.Duration
}

// Report describes the set-up and the violation, with the lines that led up to it
// or with the whole timeline of its name.
func (r Result) Report(whole bool) string {
	v := cmp.Or(r.Violation, &workload.Violation{Kind: "passed", At: r.ended, Detail: "no violation"})
	timeline := r.history.LeadUp(v)
	if whole {
		timeline = strings.Join(r.history.Timeline(v.Name, v.At), "\n")
	}
	return fmt.Sprintf("seed %d: %v\n\n%v\n\n%s", r.Seed, v, r.scenario, timeline)
}

// Run runs the scenario of a seed. With trace, the timeline has every script call.
// The seed does not fix Go's scheduler, so two runs can differ.
func Run(t *testing.T, seed uint64, trace bool) Result { return play(t, seed, draw(seed), trace) }

func play(t *testing.T, seed uint64, s *scenario, trace bool) (result Result) {
	result = Result{Seed: seed, scenario: s}
	var bubble string
	defer func() {
		// synctest panics if goroutines are left when the bubble ends.
		if p := recover(); p != nil {
			result.Violation = cmp.Or(result.Violation, violation(Leak, "", result.ended, "%v\n%s", p, stacks(bubble)))
		}
	}()
	synctest.Test(t, func(*testing.T) {
		header := make([]byte, 100)
		bubble = bubbleMark.FindString(string(header[:runtime.Stack(header, false)]))
		result.history = workload.NewHistory()
		r := &run{network: &network{
			scenario: s, history: result.history, trace: trace, dice: dice{rand.New(rand.NewPCG(seed, 1))}, lua: newInterpreter(),
			earlier: make(chan struct{}, 1), changed: make(chan struct{}), byClient: map[*dlock.Client]*session{},
		}}
		result.Violation = r.play(seed)
		result.ended = r.now()
	})
	return result
}

var bubbleMark = regexp.MustCompile(`synctest bubble \d+\]`)

// stacks returns those of the goroutines whose header has the mark.
func stacks(mark string) string {
	dump := make([]byte, 16<<20)
	all := strings.Split(string(dump[:runtime.Stack(dump, true)]), "\n\n")
	return strings.Join(slices.DeleteFunc(all, func(stack string) bool { return !strings.Contains(stack, mark) }), "\n\n")
}

type run struct {
	*network
	members []*workload.Client
	workers []*workload.Worker
}

func (r *run) play(seed uint64) *workload.Violation {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	for i := range r.clocks {
		r.nodes = append(r.nodes, newNode(r.network, i))
		defer r.nodes[i].data.Close()
	}
	go r.run(ctx)
	for i, spec := range r.clients {
		r.members = append(r.members, r.member(ctx, i))
		for n := range spec.workers {
			r.workers = append(r.workers, &workload.Worker{
				Name: fmt.Sprint(spec.name, n+1), Client: r.members[i], History: r.history, Mix: r.mix,
				Rand: rand.New(rand.NewPCG(seed, uint64(2+len(r.workers)))),
			})
		}
	}

	var v *workload.Violation
	for _, phase := range []func(context.Context) *workload.Violation{r.open, r.work, r.askForMany, r.rest} {
		if v = phase(ctx); v != nil {
			break
		}
	}
	for _, c := range r.members {
		if client := c.Current(); client != nil {
			c.Closing(client)
			_ = client.Close() // a connection that a fault has broken may fail to close
		}
	}
	// The longest delay is two TTLs, and what lands then stays for another.
	time.Sleep(4*r.longestTTL() + outage.Limit)
	return cmp.Or(r.judge(), v, r.checkEmpty())
}

func (r *run) member(ctx context.Context, index int) *workload.Client {
	spec := r.clients[index]
	return &workload.Client{
		Name: spec.name, Grace: spec.grace,
		Open: func(ctx context.Context) (*dlock.Client, error) {
			s, claims := r.newSession(index), r.claims()
			if r.now() > 0 { // the nodes that must speak for a guarantee may be dead by now
				claims = 0
			}
			client, err := dlock.Open(ctx, r.url(spec), dlock.WithLabel(spec.name), dlock.Require(claims),
				dlock.WithDialer(func(ctx context.Context, _, addr string) (net.Conn, error) { return r.dial(ctx, s, addr) }))
			r.mu.Lock()
			defer r.mu.Unlock()
			s.opened, r.byClient[client] = true, s
			return client, err
		},
		Closing: func(client *dlock.Client) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.byClient[client].closed = min(r.byClient[client].closed, r.now())
		},
		Stall: func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			for slices.ContainsFunc(r.active, func(f *fault) bool { return f.kind == pause && f.clients.has(index) }) && r.awaitLocked(ctx) { //nolint:revive // the condition waits
			}
		},
	}
}

func (r *run) open(ctx context.Context) *workload.Violation {
	var opening errgroup.Group
	for _, c := range r.members {
		opening.Go(func() error {
			client, err := c.Open(ctx)
			c.Use(client)
			return err
		})
	}
	if err := opening.Wait(); err != nil {
		return violation(workload.Misbehaved, "", r.now(), "Open failed with no fault; if it asks something new, answers.go may lack it: %v", err)
	}
	time.Sleep(lapseTime(r.guard()) + r.roundTrip) // the first use of a prefix waits for it
	return nil
}

// work runs the workers under the faults, and then lets each take every name.
func (r *run) work(ctx context.Context) *workload.Violation {
	ctx, fail := context.WithCancelCause(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer fail(nil)
	watching.Go(func() {
		if v := r.watch(ctx); v != nil {
			fail(v)
		}
	})
	// The monitor finds a stall long before this, unless its excuses never end.
	limit := r.span + time.Duration(4*len(r.workers))*(r.mix.Stay+r.promptTime()+r.longestTTL())
	defer time.AfterFunc(limit, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		fail(violation(Starvation, r.mix.Names[0], r.now(), "the workers have not finished, long after the faults ended%s", r.describeLocked(r.mix.Names[0])))
	}).Stop()

	var tasks sync.WaitGroup
	start := func(task func() error) {
		tasks.Go(func() {
			if err := task(); err != nil {
				fail(err)
			}
		})
	}
	storm, calm := context.WithTimeout(ctx, r.span)
	defer calm()
	for i := range r.faults {
		start(func() error { return r.strike(ctx, &r.faults[i]) })
	}
	for _, w := range r.workers {
		start(func() error { return w.Work(ctx, storm) })
	}
	tasks.Wait()
	for _, w := range r.workers {
		start(func() error { return w.Finish(ctx) })
	}
	tasks.Wait()

	err := context.Cause(ctx)
	if v, _ := errors.AsType[*workload.Violation](err); v != nil || err == nil {
		return v
	}
	return violation(workload.Misbehaved, "", r.now(), "a client could not be opened again: %v", err)
}

func (r *run) strike(ctx context.Context, f *fault) error {
	if !outage.Sleep(ctx, f.at) {
		return nil
	}
	r.mu.Lock()
	r.startLocked(f)
	victim := slices.IndexFunc(r.members, func(c *workload.Client) bool { return f.kind == crash && f.clients.has(r.byClient[c.Current()].index) })
	if victim >= 0 {
		r.byClient[r.members[victim].Current()].crashed = true
	}
	r.mu.Unlock()
	if victim >= 0 {
		return r.members[victim].Restart(ctx)
	}
	return nil
}

// askForMany has one client ask for many free names at once, and keep them until
// it has all.
func (r *run) askForMany(ctx context.Context) *workload.Violation {
	if r.burst == 0 {
		return nil
	}
	time.Sleep(3*r.longestTTL() + time.Second) // so that no fault has any effect left
	r.history.Note("%s asks for %d free names", r.workers[0].Name, r.burst)
	ctx, cancel := context.WithTimeout(ctx, r.burstTime())
	defer cancel()
	var granted atomic.Int64
	var holders sync.WaitGroup
	for i := range r.burst {
		holders.Go(func() {
			_ = r.workers[0].Hold(ctx, fmt.Sprint("burst-", i), func() { // what failed is not counted
				if granted.Add(1) == int64(r.burst) {
					cancel()
				}
				<-ctx.Done()
			})
		})
	}
	<-ctx.Done()
	inTime, at := int(granted.Load()), r.now()
	if holders.Wait(); inTime < r.burst {
		return violation(Burst, fmt.Sprint("burst-", r.burst-1), at, "%d of %d free names were granted in %v", inTime, r.burst, short(r.burstTime()))
	}
	return nil
}

func (r *run) rest(context.Context) *workload.Violation {
	since := r.now()
	time.Sleep(r.burstTime())
	return r.checkRemoved(since)
}
