package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all"
	"github.com/dlock/dlock/integration/testbed"
)

type (
	// A lockFunc is one client, shared by goroutines.
	lockFunc func(ctx context.Context, name string) (unlockFunc, error)
	// An unlockFunc fails if the lock was lost.
	unlockFunc func() error
	opener     func(*trial) (lockFunc, error)
)

// A contender is a library with its settings. What follows "+" in its name is a
// tuning, which enters only the workloads that it can help.
type contender struct {
	name                string
	backends, workloads string
	open                opener
}

const (
	ours       = "dlock"
	oursCohort = "dlock+cohort"

	everywhere  = "redis redlock etcd zookeeper"
	uncontended = " alone spread alone+1ms "
	contended   = " hot crowd hot+1ms "
	standard    = uncontended + contended + " parked many "
)

var contenders = []contender{
	{ours, everywhere, standard + "queue-100 queue-1k queue-10k many-100k", openDlock()},
	{oursCohort, everywhere, "crowd", openDlock(dlock.Cohort(16))},

	{"redislock", "redis", standard, tuning{retry: 100 * time.Millisecond}.redislock}, // it has no default
	{"redislock+retry", "redis", contended, tuning{retry: time.Millisecond}.redislock},
	{"redislock+pipeline", "redis", "spread crowd", tuning{retry: time.Millisecond, pipeline: true}.redislock},
	{"redsync", "redis redlock", standard, tuning{}.redsync},
	{"redsync+retry", "redis", contended, tuning{retry: time.Millisecond}.redsync},
	{"redsync+retry", "redlock", "hot hot+1ms", tuning{jitter: 10 * time.Millisecond}.redsync}, // in a crowd it splits the vote for ever
	{"redsync+pipeline", "redis redlock", "spread", tuning{pipeline: true}.redsync},
	{"redsync+pipeline", "redlock", "crowd", tuning{jitter: time.Second, pipeline: true}.redsync},
	{"rueidislock", "redis", standard, tuning{}.rueidislock},
	{"rueidislock+noloop", "redis", uncontended + contended, tuning{noLoop: true}.rueidislock},
	{"concurrency", "etcd", contended + "alone alone+1ms parked", etcdMutex},
	{"concurrency+shared", "etcd", "spread many", etcdSharedMutex},
	{"zk", "zookeeper", standard, zkLock},

	{"floor", "redis redlock", uncontended, tuning{}.floor},
	{"floor+pipeline", "redis redlock", "spread", tuning{pipeline: true}.floor},
	{"floor", "etcd", uncontended, etcdFloor},
	{"floor", "zookeeper", uncontended, zkFloor},
}

func (c contender) enters(kind testbed.Kind, workload string) bool {
	return slices.Contains(strings.Fields(c.backends), string(kind)) && slices.Contains(strings.Fields(c.workloads), workload)
}

func openClient(t *trial) (*dlock.Client, error) {
	params := []string{"ttl=" + t.ttl.String()}
	if t.servers.Spec.Kind == testbed.ZooKeeper {
		params = append(params, "max_buffer="+zkMaxBuffer)
	}
	client, err := dlock.Open(t.ctx, t.servers.URL(params...), dlock.WithDialer(t.dial))
	if err == nil {
		t.onClose(func() { client.Close() })
	}
	return client, err
}

func openDlock(opts ...dlock.LockOption) opener {
	return func(t *trial) (lockFunc, error) {
		client, err := openClient(t)
		return func(ctx context.Context, name string) (unlockFunc, error) {
			lease, err := client.Mutex(name, opts...).Lock(ctx)
			if err != nil {
				return nil, err
			}
			return lease.Unlock, nil
		}, err
	}
}
