// Package interop_test proves that dlock shares a lock with a real peer.
package interop_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/redlock"
	"github.com/dlock/dlock/integration/testbed"
)

func TestRedsyncAndDlockExcludeEachOther(t *testing.T) {
	servers := testbed.Run(t, testbed.Spec{Kind: testbed.RedLock, Nodes: 5})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	client, err := dlock.Open(ctx, servers.URL("prefix=", "ttl=3s"))
	must(t, err)
	defer client.Close()
	var pools []redsyncredis.Pool
	for _, addr := range servers.Addrs() {
		node := redis.NewClient(&redis.Options{Addr: addr})
		defer node.Close()
		pools = append(pools, goredis.NewPool(node))
	}
	theirs := func(name string) *redsync.Mutex {
		return redsync.New(pools...).NewMutex(name, redsync.WithExpiry(time.Minute))
	}

	sides := map[string]func(string) dlock.Locker{
		"writer": func(name string) dlock.Locker { return client.Mutex(name) },
		"reader": func(name string) dlock.Locker { return client.RWMutex(name).RLocker() },
	}
	for side, ours := range sides {
		t.Run("a dlock "+side+" keeps redsync out", func(t *testing.T) {
			name := "dlock-first:" + side
			lease, err := ours(name).Lock(ctx)
			must(t, err)
			// Twice, because a failed attempt ends with a release on every node.
			for range 2 {
				if err := theirs(name).TryLockContext(ctx); !isTaken(err) {
					t.Fatalf("redsync got %v, want taken", err)
				}
			}
			must(t, lease.Unlock())
			must(t, theirs(name).LockContext(ctx))
		})

		t.Run("redsync keeps a dlock "+side+" out", func(t *testing.T) {
			name := "redsync-first:" + side
			m := theirs(name)
			must(t, m.LockContext(ctx))
			if _, err := ours(name).TryLock(ctx); !errors.Is(err, dlock.ErrBusy) {
				t.Fatalf("TryLock got %v, want ErrBusy", err)
			}
			done := make(chan error, 1)
			go func() {
				done <- dlock.Do(ctx, ours(name), func(context.Context, *dlock.Lease) error { return nil })
			}()
			select {
			case err := <-done:
				t.Fatalf("Lock returned %v while redsync held the name", err)
			case <-time.After(300 * time.Millisecond):
			}
			if ok, err := m.UnlockContext(ctx); !ok {
				t.Fatalf("redsync lost its lock: %v", err)
			}
			must(t, <-done) // redsync notifies nobody, so this is the waiter's own re-check
		})
	}
}

func isTaken(err error) bool {
	_, ok := errors.AsType[*redsync.ErrTaken](err)
	return ok
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
