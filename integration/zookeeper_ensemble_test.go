package integration_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/backend"
	"github.com/dlock/dlock/backend/zookeeper"
	"github.com/dlock/dlock/conformance"
	"github.com/dlock/dlock/integration/testbed"
)

// TestZooKeeperEnsemble runs on three members, with a password and TLS.
func TestZooKeeperEnsemble(t *testing.T) {
	s := testbed.Run(t, testbed.Spec{Kind: testbed.ZooKeeper, Nodes: 3, Password: true, TLS: true})
	t.Run("Refusals", func(t *testing.T) { zkEnsembleRefusals(t, s) })
	t.Run("Conformance", func(t *testing.T) {
		h := zkHarness(s)
		h.Parallel = 16              // each client opens with two TLS handshakes, on a cold JVM
		h.Restart, h.Wipe = nil, nil // slow here, and run on the single server
		conformance.Run(t, h)
	})
	t.Parallel() // only now: the suite needs the cores to itself

	type fault struct {
		name string
		// victims picks from the members, of which the leader is first.
		victims     func(nodes []*testbed.Node) []*testbed.Node
		hit, repair func(*testbed.Node, context.Context) error
	}
	leader := func(nodes []*testbed.Node) []*testbed.Node { return nodes[:1] }
	follower := func(nodes []*testbed.Node) []*testbed.Node { return nodes[1:2] }
	followers := func(nodes []*testbed.Node) []*testbed.Node { return nodes[1:] }
	cut := func(n *testbed.Node, ctx context.Context) error { return s.Partition(ctx, n) }
	heal := func(_ *testbed.Node, ctx context.Context) error { return s.Heal(ctx) }
	for _, f := range []fault{
		{"OwnFollowerCutOff", follower, cut, heal},
		{"OwnLeaderCutOff", leader, cut, heal},
		{"LeaderFrozen", leader, (*testbed.Node).Freeze, (*testbed.Node).Thaw},
		{"QuorumLost", followers, (*testbed.Node).Freeze, (*testbed.Node).Thaw},
		{"LeaderKilled", leader, (*testbed.Node).Kill, (*testbed.Node).Start},
	} {
		t.Run(f.name, func(t *testing.T) {
			head, err := s.Leader(t.Context())
			must(t, err)
			rest := slices.DeleteFunc(slices.Clone(s.Nodes), func(n *testbed.Node) bool { return n == head })
			victims := f.victims(append([]*testbed.Node{head}, rest...))
			onVictims := func(act func(*testbed.Node, context.Context) error) func() {
				return func() {
					for _, n := range victims {
						testbed.Check(t, act(n, context.WithoutCancel(t.Context())))
					}
				}
			}
			zkSurvives(t, s, victims, onVictims(f.hit), onVictims(f.repair))
		})
	}
}

// zkSurvives holds one name through a victim alone, and contends for another
// through all members, from before a fault until after its repair.
func zkSurvives(t *testing.T, s *testbed.Setup, victims []*testbed.Node, hit, repair func()) {
	params := []string{"ttl=2s", "prefix=/" + strings.ReplaceAll(t.Name(), "/", "-") + "/"}
	pinned := open(t, s.URLFor([]string{victims[0].Addr}, params...))
	roaming := open(t, s.URL(params...), dlock.Require(dlock.Consensus|dlock.FIFO))
	var ref zkReferee
	awaitTurns := zkContend(t, &ref, pinned, roaming, open(t, s.URL(params...)))
	awaitTurns()

	held := hold(t, pinned.Mutex("held"))
	ref.grant(t, "held", held)
	rival := make(chan error, 1)
	go func() {
		rival <- dlock.Do(t.Context(), roaming.Mutex("held"), func(_ context.Context, lease *dlock.Lease) error {
			ref.grant(t, "held", lease)
			return nil
		})
	}()
	queued(t, roaming, "held", 2)

	hit()
	repair = sync.OnceFunc(repair)
	defer repair()
	rivalIsDone := func() bool { return len(rival) > 0 }
	if len(victims) == 1 {
		await(t, "the majority passes the lock on", rivalIsDone)
	} else {
		await(t, "the holder is told", func() bool { return held.Err() != nil })
		if _, err := roaming.Mutex("free").TryLock(t.Context()); !errors.Is(err, dlock.ErrUnavailable) {
			t.Errorf("TryLock without a quorum: %v, want ErrUnavailable", err)
		}
	}
	repair()
	must(t, s.Ready(t.Context()))
	await(t, "the rival has had its turn", rivalIsDone)
	must(t, <-rival)
	if err := held.Unlock(); !errors.Is(err, dlock.ErrLost) {
		t.Errorf("Unlock after the fault: %v, want ErrLost", err)
	}
	awaitTurns()
}

// A zkReferee checks each grant against the last one of its name.
type zkReferee struct{ last sync.Map }

func (r *zkReferee) grant(t *testing.T, name string, lease *dlock.Lease) {
	if last, ok := r.last.Swap(name, lease); ok {
		last := last.(*dlock.Lease)
		if last.Err() == nil && lease.Err() == nil {
			t.Errorf("%s has two holders, with tokens %d and %d", name, last.Token(), lease.Token())
		}
		if lease.Token() <= last.Token() && lease.Err() == nil {
			t.Errorf("%s: token %d follows %d", name, lease.Token(), last.Token())
		}
	}
}

// zkContend has two workers on each client take turns until the test ends. The
// function that it returns waits until each has had one more.
func zkContend(t *testing.T, ref *zkReferee, clients ...*dlock.Client) func() {
	turns := make([]atomic.Int64, 2*len(clients))
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	for i := range turns {
		wg.Go(func() {
			for t.Context().Err() == nil {
				err := dlock.Do(t.Context(), clients[i/2].Mutex("hot"), func(_ context.Context, lease *dlock.Lease) error {
					ref.grant(t, "hot", lease)
					turns[i].Add(1)
					time.Sleep(20 * time.Millisecond)
					return nil
				})
				if err != nil && !errors.Is(err, dlock.ErrLost) && t.Context().Err() == nil {
					t.Errorf("worker %d: %v", i, err)
					return
				}
			}
		})
	}
	return func() {
		t.Helper()
		for i := range turns {
			before := turns[i].Load()
			await(t, "every worker has had a turn", func() bool { return turns[i].Load() > before })
		}
	}
}

func zkEnsembleRefusals(t *testing.T, s *testbed.Setup) {
	good := func() zookeeper.Options {
		return zookeeper.Options{Servers: s.Addrs(), Username: testbed.Username, Password: testbed.Password, TLS: s.TLSConfig()}
	}
	zkBackend(t, good())
	for _, c := range []struct {
		name, want string
		permanent  bool
		spoil      func(*zookeeper.Options)
	}{
		{"wrong password", "password", true, func(o *zookeeper.Options) { o.Password += "!" }},
		{"unknown authority", "certificate", true, func(o *zookeeper.Options) { o.TLS.RootCAs = nil }},
		{"wrong server name", "other.test", true, func(o *zookeeper.Options) { o.TLS.ServerName = "other.test" }},
		{"no client certificate", "", false, func(o *zookeeper.Options) { o.TLS.Certificates = nil }}, // the alert can lose a race with the reset
		{"no TLS", "TLS", false, func(o *zookeeper.Options) { o.TLS = nil }},
		{"no time to renew", "tick is 200ms", true, func(o *zookeeper.Options) { o.TTL, o.Grace = time.Second, 500*time.Millisecond }},
	} {
		opts := good()
		c.spoil(&opts)
		b, err := zookeeper.New(t.Context(), opts)
		if err == nil {
			_ = b.Close()
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), testbed.Password) || c.permanent && !backend.IsPermanent(err) {
			t.Errorf("%s: %v; want an error about %q (permanent: %t)", c.name, err, c.want, c.permanent)
		}
	}
}
