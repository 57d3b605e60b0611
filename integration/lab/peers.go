package lab

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"sync/atomic"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/go-zookeeper/zk"
	"github.com/redis/go-redis/v9"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/dlock/dlock/integration/testbed"
)

// The peers keep their defaults, and their holders heed every sign of a loss that
// the library gives. docs/lab/peers.md says the same in words.

// watchdog is the loop of redislock's README: renew every third of the lease, and stop
// the work at the first error.
func watchdog(lease time.Duration, renew func(context.Context) error, unlock func()) *hold {
	work, stop := context.WithCancel(context.Background())
	go func() {
		defer stop()
		for tick := time.Tick(lease / 3); ; {
			select {
			case <-work.Done():
				return
			case <-tick:
			}
			if renew(work) != nil {
				return
			}
		}
	}()
	return &hold{held: func() bool { return work.Err() == nil }, unlock: func() { stop(); unlock() }}
}

func openRedislock(t *target) (locker, error) {
	var db *redis.Client
	if t.Kind == testbed.Sentinel {
		db = redis.NewFailoverClient(&redis.FailoverOptions{MasterName: testbed.MasterName, SentinelAddrs: t.Addrs, Dialer: t.dial})
	} else {
		db = redis.NewClient(&redis.Options{Addr: t.Addrs[0], Dialer: t.dial})
	}
	client := redislock.New(db)
	lock := func(ctx context.Context, name string) (*hold, error) {
		return retry(ctx, func() (*hold, error) {
			l, err := client.Obtain(ctx, name, t.Lease, nil)
			if err != nil {
				return nil, err
			}
			refresh := func(ctx context.Context) error { return l.Refresh(ctx, t.Lease, nil) }
			return watchdog(t.Lease, refresh, func() { _ = l.Release(context.Background()) }), nil
		})
	}
	return locker{lock: lock, close: func() { db.Close() }}, nil
}

func openRedsync(t *target) (locker, error) {
	var nodes []*redis.Client
	var pools []redsyncredis.Pool
	for _, addr := range t.Addrs {
		// Without this option, go-redis would ignore redsync's time limit for a node.
		db := redis.NewClient(&redis.Options{Addr: addr, Dialer: t.dial, ContextTimeoutEnabled: true})
		nodes, pools = append(nodes, db), append(pools, goredis.NewPool(db))
	}
	client := redsync.New(pools...)
	lock := func(ctx context.Context, name string) (*hold, error) {
		return retry(ctx, func() (*hold, error) {
			m := client.NewMutex(name, redsync.WithExpiry(t.Lease), redsync.WithFailFast(true))
			if err := m.LockContext(ctx); err != nil {
				return nil, err
			}
			var until atomic.Pointer[time.Time] // a Mutex is not for two goroutines
			until.Store(new(m.Until()))
			h := watchdog(t.Lease, func(ctx context.Context) error {
				_, err := m.ExtendContext(ctx)
				until.Store(new(m.Until()))
				return err
			}, func() { _, _ = m.Unlock() })
			extended := h.held
			h.held = func() bool { return extended() && time.Now().Before(*until.Load()) }
			return h, nil
		})
	}
	return locker{lock: lock, close: func() {
		for _, db := range nodes {
			db.Close()
		}
	}}, nil
}

func dialEtcd(addrs []string, dial func(context.Context, string, string) (net.Conn, error)) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{
		Endpoints: addrs, Logger: zap.NewNop(),
		DialKeepAliveTime: 10 * time.Second, DialKeepAliveTimeout: time.Second, // gRPC allows no sooner ping
		DialOptions: []grpc.DialOption{
			grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dial(ctx, "tcp", addr) }),
		},
	})
}

// openConcurrency shares one session among names, and replaces it when it has ended.
func openConcurrency(t *target) (locker, error) {
	client, err := dialEtcd(t.Addrs, t.dial)
	var current atomic.Pointer[concurrency.Session]
	session := func(ctx context.Context) (*concurrency.Session, error) {
		if s := current.Load(); s != nil && s.Ctx().Err() == nil {
			return s, nil
		}
		ttl := int(t.Lease.Seconds())
		lease, err := client.Grant(ctx, int64(ttl))
		if err != nil {
			return nil, err
		}
		s, err := concurrency.NewSession(client, concurrency.WithLease(lease.ID), concurrency.WithTTL(ttl))
		current.Store(s)
		return s, err
	}
	lock := func(ctx context.Context, name string) (*hold, error) {
		return retry(ctx, func() (*hold, error) {
			s, err := session(ctx)
			if err != nil {
				return nil, err
			}
			m := concurrency.NewMutex(s, name)
			if err = m.Lock(ctx); errors.Is(err, concurrency.ErrSessionExpired) || errors.Is(err, rpctypes.ErrLeaseNotFound) {
				s.Orphan()
			}
			return &hold{held: func() bool { return s.Ctx().Err() == nil }, unlock: func() { _ = m.Unlock(client.Ctx()) }}, err
		})
	}
	return locker{lock: lock, close: func() { client.Close() }}, err
}

func dialZooKeeper(t *target, onEvent zk.EventCallback) (*zk.Conn, error) {
	dial := func(network, addr string, limit time.Duration) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		defer cancel()
		return t.dial(ctx, network, addr)
	}
	conn, _, err := zk.Connect(t.Addrs, t.Lease, zk.WithDialer(dial), zk.WithLogger(log.New(io.Discard, "", 0)), zk.WithEventCallback(onEvent))
	return conn, err
}

// openZKLock stops its holders when the connection drops. zk.Lock itself never
// reports a loss, and the session's expiry is known only once a server is reached again.
func openZKLock(t *target) (locker, error) {
	var drops atomic.Int64
	conn, err := dialZooKeeper(t, func(e zk.Event) {
		if e.State == zk.StateDisconnected {
			drops.Add(1)
		}
	})
	lock := func(ctx context.Context, name string) (*hold, error) {
		return retry(ctx, func() (*hold, error) {
			l := zk.NewLock(conn, "/"+name, zk.WorldACL(zk.PermAll))
			err := l.Lock()
			before := drops.Load()
			return &hold{held: func() bool { return drops.Load() == before }, unlock: func() { _ = l.Unlock() }}, err
		})
	}
	return locker{lock: lock, close: func() { conn.Close() }}, err
}
