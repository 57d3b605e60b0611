package lab

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock"
	_ "github.com/dlock/dlock/backend/all" // every set-up's backend
	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
	"github.com/dlock/dlock/once"
)

// A target is all that a library needs to reach its servers.
type target struct {
	URL   string
	Kind  testbed.Kind
	Addrs []string
	Lease time.Duration

	dial faultnet.DialFunc
}

// A locker is one client of some lock library.
type locker struct {
	// lock waits for the name, through outages, until ctx ends.
	lock  func(ctx context.Context, name string) (*hold, error)
	close func()
	// client is nil for any library but dlock.
	client *dlock.Client
}

// A hold is a lock as its holder sees it.
type hold struct {
	// held is the library's answer to whether the work may go on.
	held   func() bool
	unlock func()
	// lease is nil for any library but dlock.
	lease *dlock.Lease
}

func openMutex(t *target) (locker, error) {
	client, err := dlock.Open(context.Background(), t.URL, dlock.WithDialer(t.dial))
	lock := func(ctx context.Context, name string) (*hold, error) {
		lease, err := client.Mutex(name).Lock(ctx)
		if err != nil {
			return nil, err
		}
		return leaseHold(lease, func() { _ = lease.Unlock() }), nil // held has reported any loss
	}
	return locker{lock: lock, close: func() { client.Close() }, client: client}, err
}

func leaseHold(lease *dlock.Lease, unlock func()) *hold {
	return &hold{held: func() bool { return lease.Err() == nil }, unlock: unlock, lease: lease}
}

// errReplayed is what a lock of [openOnce] returns if the work has been done.
var errReplayed = errors.New("the key has a result")

// openOnce makes once.Do look like a lock, which is held while Do's function runs.
func openOnce(t *target) (locker, error) {
	l, err := openMutex(t)
	l.lock = func(ctx context.Context, name string) (*hold, error) {
		return retry(ctx, func() (*hold, error) {
			entered, leave, left := make(chan *dlock.Lease), make(chan struct{}), make(chan struct{})
			var err error
			go func() {
				defer close(left)
				_, err = once.Do(ctx, l.client, name, func(_ context.Context, a once.Attempt) ([]byte, error) {
					entered <- a.Lease
					<-leave
					return nil, a.Lease.Err()
				})
			}()
			select {
			case lease := <-entered:
				return leaseHold(lease, sync.OnceFunc(func() { close(leave); <-left })), nil
			case <-left:
				if err == nil {
					err = backoff.Permanent(errReplayed)
				}
				return nil, err
			}
		})
	}
	return l, err
}

// retryEvery is how soon a library that has no queue asks again.
const retryEvery = 200 * time.Millisecond

func retry(ctx context.Context, try func() (*hold, error)) (*hold, error) {
	return backoff.Retry(ctx, try, backoff.WithBackOff(backoff.NewConstantBackOff(retryEvery)))
}
