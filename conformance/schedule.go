package conformance

import (
	"cmp"
	"context"
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"testing"
	"time"
)

// pace is the longest that one case's start holds up the next. Clients that all
// connect at once would starve the first renewals.
const pace = 50 * time.Millisecond

// A runner calls check, which runs the named case, and deals with its verdict.
type runner func(name string, check func(context.Context) verdict)

// subtests runs each case as a subtest of t.
func subtests(t *testing.T) runner {
	return func(name string, check func(context.Context) verdict) {
		t.Run(name, func(t *testing.T) { check(t.Context()).report(t) })
	}
}

// schedule runs cases, each in its turn. It starts none after ctx has ended, and
// returns when all have cleaned up.
func schedule(ctx context.Context, h Harness, list []testCase, run runner) {
	slots := make(chan struct{}, h.Parallel)
	start := func(group *sync.WaitGroup, c testCase) {
		slots <- struct{}{}
		if len(slots) > 1 {
			awaitSpareCPU(ctx)
		}
		if ctx.Err() != nil {
			<-slots
			return
		}
		starting, underWay := context.WithTimeout(ctx, pace)
		group.Go(func() {
			defer func() { underWay(); <-slots }()
			run(c.name, func(ctx context.Context) verdict { return c.checkAndSignal(ctx, h, underWay) })
		})
		<-starting.Done()
	}

	var background, running sync.WaitGroup
	for _, c := range slices.SortedStableFunc(slices.Values(list), func(a, b testCase) int { return cmp.Compare(a.rank(), b.rank()) }) {
		switch c.turn {
		case throughout:
			start(&background, c)
		case beside:
			start(&running, c)
		case alone:
			background.Wait()
			fallthrough
		case allCPU:
			running.Wait()
			start(&running, c)
		}
	}
	running.Wait()
	background.Wait()
}

// awaitSpareCPU holds a case back, for up to three seconds, while this process has more
// work than processors. The cases are then as many as the machine can serve, and a
// busy one makes the suite slower rather than its round trips longer than a lease.
func awaitSpareCPU(ctx context.Context) {
	runnable := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
	for calm, limit := 0, time.Now().Add(3*time.Second); calm < 8 && ctx.Err() == nil && time.Now().Before(limit); calm++ {
		time.Sleep(2 * time.Millisecond)
		if metrics.Read(runnable); runnable[0].Value.Uint64() > uint64(runtime.GOMAXPROCS(0)) {
			calm = -1
		}
	}
}

// rank puts long waits early, so that no slot idles at the end. But a server
// that has just started can be too slow to keep a short lease alive, so the cases
// with long leases go before those with short ones.
func (c testCase) rank() int {
	rank := 0
	switch {
	case c.turn == throughout:
		return -1
	case c.turn != beside:
		return 2 + int(c.turn)
	case c.lapses:
		rank = 2
	}
	if !c.slow && c.extraTime == 0 {
		rank++
	}
	return rank
}
