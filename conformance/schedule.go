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

// schedule runs cases as subtests of t, each in its turn.
func schedule(t *testing.T, h Harness, list []testCase) {
	slots := make(chan struct{}, h.Parallel)
	start := func(group *sync.WaitGroup, c testCase) {
		slots <- struct{}{}
		if len(slots) > 1 {
			awaitSpareCPU()
		}
		starting, underWay := context.WithTimeout(t.Context(), pace)
		group.Go(func() {
			defer func() { underWay(); <-slots }()
			t.Run(c.name, func(t *testing.T) { c.checkAndSignal(t.Context(), h, underWay).report(t) })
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
func awaitSpareCPU() {
	runnable := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}
	for calm, limit := 0, time.Now().Add(3*time.Second); calm < 8 && time.Now().Before(limit); calm++ {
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
