package integration_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/integration/testbed"
)

func TestEtcdClusterFaults(t *testing.T) {
	t.Parallel()
	s := testbed.Run(t, testbed.Spec{Kind: testbed.Etcd, Nodes: 3})

	t.Run("LeaderKilled", func(t *testing.T) {
		leader, _ := etcdRoles(t, s)
		etcdRidesOut(t, s, leader, leader.Kill, leader.Start)
	})
	t.Run("LeaderFrozen", func(t *testing.T) {
		leader, _ := etcdRoles(t, s)
		etcdRidesOut(t, s, leader, leader.Freeze, leader.Thaw)
	})

	// Each holder knows one member only, which still answers when it is cut off.
	for _, role := range []string{"Leader", "Follower"} {
		t.Run("HolderCutOffWith"+role, func(t *testing.T) {
			own, followers := etcdRoles(t, s)
			if role == "Follower" {
				own = followers[0]
			}
			holder := open(t, s.URLFor([]string{own.Addr}, "ttl=3s"), dlock.Require(dlock.Consensus))
			lease := hold(t, holder.Mutex(t.Name()))
			turns := etcdLineUp(t, s, own, lease)
			testbed.Check(t, s.Partition(t.Context(), own))
			err := turns()
			testbed.Check(t, s.Heal(t.Context()))
			must(t, err)
			if err := lease.Unlock(); !errors.Is(err, dlock.ErrLost) {
				t.Errorf("Unlock = %v, want ErrLost", err)
			}
			must(t, <-turn(t, holder.Mutex(t.Name())))
		})
	}

	t.Run("QuorumLostAndRegained", func(t *testing.T) {
		leader, followers := etcdRoles(t, s)
		holder := open(t, s.URL("ttl=3s"))
		lease := hold(t, holder.Mutex(t.Name()))
		turns := etcdLineUp(t, s, leader, lease)
		testbed.Check(t, errors.Join(followers[0].Kill(t.Context()), followers[1].Kill(t.Context())))
		if _, err := holder.Mutex("other").TryLock(t.Context()); !errors.Is(err, dlock.ErrUnavailable) {
			t.Errorf("a try without a quorum = %v, want ErrUnavailable", err)
		}
		await(t, "the holder is told", func() bool { return lease.Context().Err() != nil })
		testbed.Check(t, errors.Join(followers[0].Start(t.Context()), followers[1].Start(t.Context())))
		must(t, errors.Join(turns(), <-turn(t, holder.Mutex(t.Name()))))
	})
}

func etcdRoles(t *testing.T, s *testbed.Setup) (leader *testbed.Node, followers []*testbed.Node) {
	testbed.Check(t, s.Ready(t.Context()))
	leader, err := s.Leader(t.Context())
	testbed.Check(t, err)
	return leader, slices.DeleteFunc(slices.Clone(s.Nodes), func(n *testbed.Node) bool { return n == leader })
}

// etcdRidesOut checks that holders keep their locks when the member that they use fails.
func etcdRidesOut(t *testing.T, s *testbed.Setup, member *testbed.Node, fault, repair func(context.Context) error) {
	const ttl = 9 * time.Second
	dial, unpin := etcdPin(s, member)
	byURL := open(t, s.URL("ttl="+ttl.String()), dlock.WithDialer(dial))
	byClient := etcdClient(t, etcdRaw(t, s, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		return dial(ctx, "tcp", addr)
	})), ttl)
	unpin()
	leases := []*dlock.Lease{hold(t, byURL.Mutex(t.Name())), hold(t, byClient.Mutex("x"))}
	turns := etcdLineUp(t, s, member, leases[0])

	testbed.Check(t, fault(t.Context()))
	defer func() { testbed.Check(t, repair(t.Context())) }()
	failed := time.Now()
	for _, lease := range leases {
		renewed(t, lease, ttl-time.Since(failed))
	}
	must(t, <-turn(t, open(t, s.URL()).Mutex("opened meanwhile")))
	must(t, errors.Join(leases[0].Unlock(), leases[1].Unlock(), turns()))
}

// etcdPin returns a dial function that reaches only one member until unpin.
func etcdPin(s *testbed.Setup, member *testbed.Node) (dial func(context.Context, string, string) (net.Conn, error), unpin func()) {
	var free atomic.Bool
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr != member.Addr && !free.Load() {
			return nil, errors.New("pinned to another member")
		}
		return s.Dial(ctx, network, addr)
	}, func() { free.Store(true) }
}

// etcdLineUp queues three clients behind holder. They list every member, and
// start on the given one. The result waits for their turns, and fails if one
// came while the last holder still believed in its lease, or with no higher token.
func etcdLineUp(t *testing.T, s *testbed.Setup, member *testbed.Node, holder *dlock.Lease) (turns func() error) {
	var last atomic.Pointer[dlock.Lease]
	last.Store(holder)
	var group errgroup.Group
	for i := range 3 {
		dial, unpin := etcdPin(s, member)
		c := open(t, s.URL("ttl=6s"), dlock.WithDialer(dial))
		unpin()
		group.Go(func() error {
			return dlock.Do(bounded(t), c.Mutex(t.Name()), func(_ context.Context, l *dlock.Lease) error {
				if before := last.Swap(l); before.Context().Err() == nil || before.Token() >= l.Token() {
					return fmt.Errorf("token %d was granted after %d (told first: %v)", l.Token(), before.Token(), before.Context().Err() != nil)
				}
				return nil
			})
		})
		queued(t, c, t.Name(), i+2)
	}
	return group.Wait
}
