package integration_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/conformance"
	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
	"github.com/dlock/dlock/internal/workload"
)

const (
	soakVar      = "DLOCK_SOAK"
	soakChildVar = "DLOCK_SOAK_CHILD"
	soakTTL      = 3 * time.Second
	soakRound    = 20 * time.Second
	soakWait     = 30 * time.Second // for one lock or one count
	soakRounds   = 3                // the fewest that show a trend
	soakOverrun  = 5 * time.Minute  // for starting servers, and the last round
)

// TestSoak runs the random workload on every backend at once. Each gets a
// process of its own, so that goroutines and heap are its own too.
func TestSoak(t *testing.T) {
	text := strings.ToLower(strings.TrimSpace(os.Getenv(soakVar)))
	if text == "" {
		t.Skip("the soak runs only when asked for, as by " + soakVar + "=10m or `make soak`")
	}
	length, err := time.ParseDuration(text)
	if err != nil || length <= 0 || length > time.Hour {
		t.Fatalf("%s must be a duration with a unit, such as 10m, and at most 1h", soakVar)
	}
	child := os.Getenv(soakChildVar) != ""
	if deadline, ok := t.Deadline(); ok && !child && time.Until(deadline) < length+soakOverrun {
		t.Fatalf("a soak of %v needs a -timeout above %v", length, length+soakOverrun)
	}

	var soaks sync.WaitGroup
	for _, spec := range []testbed.Spec{
		{Kind: testbed.Redis, Fsync: true},
		{Kind: testbed.RedLock, Fsync: true},
		{Kind: testbed.Etcd, Nodes: 3},
		{Kind: testbed.ZooKeeper, Nodes: 3},
	} {
		soaks.Go(func() {
			t.Run(string(spec.Kind), func(t *testing.T) {
				if child {
					soak(t, testbed.Run(t, spec), length)
					return
				}
				cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v",
					"-test.run=^TestSoak$/^"+string(spec.Kind)+"$", "-test.timeout="+(length+soakOverrun).String())
				cmd.Env = append(os.Environ(), soakChildVar+"=1", "DLOCK_TESTBED_REQUIRED=1")
				cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
				must(t, cmd.Run())
			})
		})
	}
	soaks.Wait()
}

func soak(t *testing.T, s *testbed.Setup, length time.Duration) {
	var h conformance.Harness
	switch s.Spec.Kind {
	case testbed.Etcd:
		h = etcdHarness(s, etcdRaw(t, s))
	case testbed.ZooKeeper:
		h = zkHarness(s)
	default:
		h = redisHarness(t, s)
	}
	prefix := h.Prefix + "soak-"
	config := workload.Config{Actions: workload.Everything, TTL: soakTTL, Pause: 200 * time.Millisecond, MinGrants: 100, Overtime: time.Minute}
	proxies := []*faultnet.Proxy{faultnet.New(s.Dial), faultnet.New(s.Dial), faultnet.New(s.Dial)}
	for i, proxy := range proxies {
		t.Cleanup(proxy.Close)
		c := soakOpen(t, string(rune('A'+i)), s.URL("ttl="+soakTTL.String(), "prefix="+prefix), proxy)
		config.Clients = append(config.Clients, workload.Behind(proxy, c, soakTTL))
	}
	w, err := workload.New(config)
	must(t, err)
	t.Logf("%v, %s=%d", s, workload.SeedVar, w.Seed)

	awaitKeys := func(what string, want func(int) bool) {
		await(t, what, func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), soakWait)
			defer cancel()
			n, err := h.Count(ctx, prefix)
			return err == nil && want(n)
		})
	}
	lease := hold(t, config.Clients[0].Current().Mutex("probe"))
	awaitKeys("the count of keys shows a held lock", func(n int) bool { return n > 0 })
	_ = lease.Unlock()

	var goroutines, heap []int
	rng, began := rand.New(rand.NewPCG(w.Seed, 1)), time.Now()
	for len(heap) < soakRounds || time.Since(began) < length {
		round, struck := min(soakRound, length/soakRounds), make(chan error, 1)
		go func() { struck <- soakStrike(t.Context(), s, rng, round/2) }()
		must(t, errors.Join(w.Round(t.Context(), round), <-struck))

		// A pool's size depends on the last fault. A reset and one turn make samples alike.
		for i, proxy := range proxies {
			proxy.Reset()
			soakTurn(t, config.Clients[i].Current().Mutex("probe"))
		}
		time.Sleep(soakTTL / 3) // one beat of the watchdog
		awaitKeys("no key is left on the servers", func(n int) bool { return n == 0 })
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // the second empties each sync.Pool
		runtime.ReadMemStats(&stats)
		goroutines, heap = append(goroutines, runtime.NumGoroutine()), append(heap, int(stats.HeapAlloc>>10))
	}

	t.Logf("%v: %d grants, %d of them lost; %d calls gave up; %d puts, %d gets and %d sightings; %d network faults and %d server faults; 0 violations; 0 keys after each of %d rounds",
		time.Since(began).Round(time.Second), w.Grants, w.Lost, w.GaveUp, w.Puts, w.Gets, w.Sightings, w.Faults, len(heap), len(heap))
	if min(w.Puts, w.Gets, w.Sightings) == 0 {
		t.Error("records or watches went unchecked")
	}
	soakFlat(t, "goroutines", goroutines)
	soakFlat(t, "KiB of heap", heap)
	if t.Failed() {
		profile, err := os.CreateTemp("", "dlock-heap-")
		must(t, err)
		must(t, errors.Join(pprof.WriteHeapProfile(profile), profile.Close()))
		t.Logf("a heap profile is in %s; GODEBUG=memprofilerate=1 makes it exact", profile.Name())
	}
}

// soakOpen outwaits servers that are slow because all the others are starting too.
func soakOpen(t *testing.T, name, url string, proxy *faultnet.Proxy) *workload.Client {
	c := &workload.Client{Name: name, Open: func(ctx context.Context) (*dlock.Client, error) {
		return dlock.Open(ctx, url, dlock.WithDialer(proxy.Dial), dlock.Require(dlock.SurvivesRestart))
	}}
	var first *dlock.Client
	var err error
	await(t, "the servers accept a client", func() bool {
		first, err = c.Open(t.Context())
		return !errors.Is(err, dlock.ErrUnavailable)
	})
	must(t, err)
	c.Use(first)
	t.Cleanup(func() { _ = c.Current().Close() })
	return c
}

// soakTurn registers no clean-up, which would show as growth.
func soakTurn(t *testing.T, l dlock.Locker) {
	ctx, cancel := context.WithTimeout(t.Context(), soakWait)
	defer cancel()
	lease, err := l.Lock(ctx)
	must(t, err)
	_ = lease.Unlock()
}

// soakStrike crashes or freezes one server, at some moment within d. Every
// set-up in the soak claims to survive that.
func soakStrike(ctx context.Context, s *testbed.Setup, rng *rand.Rand, d time.Duration) error {
	time.Sleep(time.Duration(rng.Int64N(int64(d) + 1)))
	node := s.Nodes[rng.IntN(len(s.Nodes))]
	if rng.IntN(2) == 0 {
		return errors.Join(node.Restart(ctx), s.Ready(ctx))
	}
	err := node.Freeze(ctx)
	time.Sleep(time.Duration(rng.Int64N(int64(soakTTL * 3 / 2))))
	return errors.Join(err, node.Thaw(ctx), s.Ready(ctx))
}

// soakFlat compares the medians of the middle and the last third of the samples.
// The first third is warm-up, in which caches fill and connection pools near
// their peak. A pool can still gain a connection later, so a tenth is allowed.
func soakFlat(t *testing.T, what string, samples []int) {
	third := len(samples) / 3
	median := func(from int) int { return slices.Sorted(slices.Values(samples[from : from+third]))[third/2] }
	middle, last := median(third), median(len(samples)-third)
	t.Logf("%s: %d midway, %d at last; after each round: %v", what, middle, last, samples)
	if last > middle+middle/10 {
		t.Errorf("%s grew by more than a tenth", what)
	}
}
