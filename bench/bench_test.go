package main

import (
	"bytes"
	"context"
	"maps"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func runHot(t *testing.T, lock lockFunc) (s sample) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		hot := workload{run: cycle, clients: 4, goroutines: 4, inside: time.Millisecond}
		c := contender{open: func(*trial) (lockFunc, error) { return lock, nil }}
		var err error
		if s, err = hot.try(t.Context(), site{}, c, time.Second); err != nil {
			t.Fatal(err)
		}
	})
	return s
}

func TestALockThatAdmitsEveryoneIsCaught(t *testing.T) {
	s := runHot(t, func(context.Context, string) (unlockFunc, error) { return func() error { return nil }, nil })
	if (results{{Contender: ours, Rounds: []sample{s}}}).faults() == nil {
		t.Fatalf("no fault in %v", s)
	}
}

func TestAPerfectLockHasTheFiguresThatFollowFromItsWorkload(t *testing.T) {
	channel := sync.OnceValue(func() chan struct{} { return make(chan struct{}, 1) }) // made in the bubble
	s := runHot(t, func(context.Context, string) (unlockFunc, error) {
		channel() <- struct{}{}
		return func() error { <-channel(); return nil }, nil
	})
	if s[rate] < 998 || s[rate] > 1002 || s[p99] != 3 || s[fairness] < 0.999 || s[starved] != 0 || s[overlaps] != 0 {
		t.Fatalf("got %v, want 1,000 fair cycles a second with waits of 3 ms", s)
	}
}

func TestAllocationsAreCountedForEachCycle(t *testing.T) {
	var kept [100]*[64]byte
	channel := sync.OnceValue(func() chan struct{} { return make(chan struct{}, 1) })
	s := runHot(t, func(context.Context, string) (unlockFunc, error) {
		channel() <- struct{}{}
		for i := range kept {
			kept[i] = new([64]byte)
		}
		return func() error { <-channel(); return nil }, nil
	})
	if s[allocs] < 100 || s[allocs] > 105 {
		t.Fatalf("got %v, want 100 allocations and a closure", s)
	}
}

func TestAWaiterIsWeighedWithoutItsCaller(t *testing.T) {
	for _, helpers := range []int{0, 2} {
		synctest.Test(t, func(t *testing.T) {
			held := make(chan struct{}, 1)
			lock := func(ctx context.Context, _ string) (unlockFunc, error) {
				defer runtime.KeepAlive(bytes.Repeat([]byte{1}, 8192))
				done := make(chan struct{})
				defer close(done)
				for range helpers {
					go func() { <-done }()
				}
				select {
				case held <- struct{}{}:
					return func() error { <-held; return nil }, nil
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			}
			w := workload{run: weighWaiters, clients: 1, goroutines: 500}
			s, err := w.try(t.Context(), site{}, contender{open: func(*trial) (lockFunc, error) { return lock, nil }}, time.Second)
			if err != nil || math.Round(s[waiterGoroutines]) != float64(helpers) || s[waiterHeap] < 8000 || s[waiterHeap] > 11_000 {
				t.Errorf("got %v, %v, want %d goroutines and 8 KB", s, err, helpers)
			}
		})
	}
}

// onRedis is a result of the given run, with one round for each rate.
func onRedis(workload, contender string, run int64, rest sample, rates ...float64) result {
	r := result{Backend: "Redis", Workload: workload, Contender: contender, Started: time.Unix(run, 0)}
	for _, x := range rates {
		s := sample{rate: x}
		maps.Copy(s, rest)
		r.Rounds = append(r.Rounds, s)
	}
	return r
}

func TestWhichPeerARatioIsAgainst(t *testing.T) {
	peer := func(name string, speed, jain, hungry float64) results {
		rest := sample{fairness: jain, starved: hungry}
		return results{onRedis("hot", name, 1, rest, speed), onRedis("crowd", name, 1, rest, speed)}
	}
	mine := slices.Concat(peer(ours, 100, 1, 0), peer(oursCohort, 1000, 1, 0), peer(floor, 9999, 1, 0), peer("greedy", 500, 0.3, 200))
	for _, tc := range []struct {
		peers       results
		title, want string
	}{
		{slices.Concat(peer("fair", 50, 0.95, 3), peer("feeds", 80, 0.9, 0)), "hot", "fair"},
		{slices.Concat(peer("fair", 90, 0.95, 3), peer("feeds", 80, 0.9, 0), peer("slow", 1, 1, 0)), "crowd", "feeds"},
		{peer("feeds", 80, 0.9, 0), "crowd with Cohort", "greedy"},
		{slices.Concat(peer("few", 5, 0.9, 2), peer("as few", 6, 0.9, 2)), "crowd", "as few, which starves fewest"},
	} {
		c := comparisons[slices.IndexFunc(comparisons, func(c comparison) bool { return c.title == tc.title })]
		if r, _ := c.ratio(slices.Concat(mine, tc.peers), "Redis"); r.against() != tc.want {
			t.Errorf("%s is against %q, want %q", tc.title, r.against(), tc.want)
		}
	}
}

func TestAMissIsAnErrorOnlyInTheRowsThatWereRun(t *testing.T) {
	slow := results{onRedis("alone", ours, 1, nil, 80, 160, 44), onRedis("alone", "redislock", 1, nil, 100, 200, 50)}
	fast := results{onRedis("spread", ours, 1, nil, 120), onRedis("spread", "redislock", 1, nil, 100)}
	all := slices.Concat(slow, fast)
	if report, err := all.judge(slow); err == nil || !strings.Contains(report, "0.80 (0.80–0.88)") || !strings.Contains(report, "MISSED") {
		t.Errorf("got %v, and\n%s", err, report)
	}
	if report, err := all.judge(fast); err != nil || !strings.Contains(report, "1.20") {
		t.Errorf("got %v, and\n%s", err, report)
	}
	worse := results{onRedis("spread-640", ours, 1, nil, 60)}
	if report, err := all.merge(worse).judge(worse); err == nil {
		t.Errorf("twice the cost for each cycle passes:\n%s", report)
	}
}

func TestAPartialRunIsMergedAndPublished(t *testing.T) {
	file, page := filepath.Join(t.TempDir(), "results.json"), filepath.Join(t.TempDir(), "page.md")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	must(results{
		onRedis("alone", ours, 1, nil, 999), onRedis("alone", "redsync", 1, nil, 10), onRedis("alone", "redislock", 1, nil, 100),
		onRedis("alone", floor, 1, nil, 500), onRedis("alone", "retired", 1, nil, 400),
	}.save(file))
	must(os.WriteFile(page, []byte("above\n"+startMarker+"stale\n"+endMarker+"below\n"), 0o600))
	all, err := readResults(file)
	must(err)
	must(all.merge(results{onRedis("alone", ours, 2, nil, 90, 10, 80)}).publish(page))

	text, err := os.ReadFile(page)
	must(err)
	for part, want := range map[string]bool{
		"above\n": true, "below\n": true, "80 (10–90)": true, "0.80 (0.10–0.90)": true, "redislock, from a separate run": true,
		"12,500 / 2,000": true, "stale": false, "999": false, "retired": false, "missed": false, "target": false, "nan": false,
	} {
		if strings.Contains(strings.ToLower(string(text)), part) != want {
			t.Errorf("has %q: want %v, in\n%s", part, want, text)
		}
	}
}

// The tables refer to each other by name, and a mistyped one would drop a check in silence.
func TestEveryTargetIsMeasured(t *testing.T) {
	for title, byBackend := range targets {
		c := comparisons[slices.IndexFunc(comparisons, func(c comparison) bool { return c.title == title })]
		for backend := range byBackend {
			got := names(entrants(backend, c.workload), func(c contender) string { return c.name })
			if !slices.Contains(got, c.contender) || !slices.ContainsFunc(got, func(name string) bool { return result{Contender: name}.isPeer() }) {
				t.Errorf("%s on %s has only %q", title, backend, got)
			}
		}
	}
	var used []string
	for _, l := range limits {
		used = append(used, l.workload)
	}
	for _, s := range scalings {
		used = append(used, s.small, s.large)
	}
	for _, c := range contenders {
		used = append(used, strings.Fields(c.workloads)...)
	}
	for _, name := range used {
		if !slices.ContainsFunc(workloads, func(w workload) bool { return w.name == name }) {
			t.Errorf("no workload is named %q", name)
		}
	}
}
