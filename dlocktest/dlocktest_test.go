package dlocktest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/dlocktest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func lock(t *testing.T, l dlock.Locker) *dlock.Lease {
	t.Helper()
	lease, err := l.Lock(t.Context())
	want(t, err, nil)
	return lease
}

func want(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func TestLoseEndsEveryHoldOfTheNameAndSparesTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		a, b := store.Client(), store.Client()
		readers := []*dlock.Lease{lock(t, a.RWMutex("x").RLocker()), lock(t, b.RWMutex("x").RLocker())}
		other := lock(t, a.Mutex("y"))
		next := make(chan *dlock.Lease)
		go func() { next <- lock(t, b.Mutex("x")) }()
		synctest.Wait()

		start := time.Now()
		store.Lose("x")
		for _, lease := range readers {
			want(t, context.Cause(lease.Context()), dlock.ErrLost)
		}
		want(t, (<-next).Unlock(), nil)
		want(t, other.Unlock(), nil)
		if waited := time.Since(start); waited > 0 {
			t.Errorf("the next holder waited %v", waited)
		}
	})
}

func TestAnOutageFailsEveryCallUntilUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, store := t.Context(), dlocktest.New(t)
		c := store.Client(dlock.Require(dlock.Consensus | dlock.FIFO))
		lease := lock(t, c.Mutex("x"))
		calls := map[string]func() error{
			"Ping":    func() error { return c.Ping(ctx) },
			"Put":     func() error { return lease.Put(ctx, []byte("v"), time.Hour) },
			"Inspect": func() error { _, err := c.Inspect(ctx, "x"); return err },
			"Do": func() error {
				return dlock.Do(ctx, c.Mutex("y", dlock.MaxWait(0)), func(context.Context, *dlock.Lease) error { return nil })
			},
		}
		for name, call := range calls {
			store.Down()
			if err := call(); !errors.Is(err, dlock.ErrUnavailable) {
				t.Errorf("%s in an outage: %v", name, err)
			}
			store.Up()
			want(t, call(), nil)
		}
		want(t, lease.Unlock(), nil)
	})
}

func TestAnOutageGrantsNothingAndEndsHolds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := dlocktest.New(t)
		lease := lock(t, store.Client().Mutex("x"))
		time.Sleep(5 * time.Second) // so that the waiter's entry outlives the holder's
		next := make(chan *dlock.Lease, 1)
		go func() { next <- lock(t, store.Client().Mutex("x")) }()
		synctest.Wait()
		store.Down()
		time.Sleep(time.Minute)
		if want(t, lease.Err(), dlock.ErrLost); len(next) > 0 {
			t.Fatal("granted in an outage")
		}
		store.Up()
		want(t, (<-next).Unlock(), nil)
	})
}

// A recorder is a test whose failures can be read.
type recorder struct {
	testing.TB
	cleanUp func()
	errors  string
}

func (r *recorder) Cleanup(f func())                  { r.cleanUp = f }
func (r *recorder) Errorf(format string, args ...any) { r.errors += fmt.Sprintf(format, args...) }

func TestCleanUpReportsOnlyLocksThatAreStillHeld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{TB: t}
		store := dlocktest.New(r)
		c, closed := store.Client(), store.Client()
		lock(t, c.Mutex("forgotten"))
		lock(t, closed.Mutex("abandoned"))
		want(t, closed.Close(), nil)
		lock(t, c.Mutex("lost"))
		store.Lose("lost")
		late, cutOff := lock(t, c.Mutex("late")), lock(t, c.Mutex("cut off"))
		store.Down()
		want(t, cutOff.Unlock(), nil)
		time.AfterFunc(100*time.Millisecond, func() { _ = late.Unlock() })

		if r.cleanUp(); !strings.HasSuffix(r.errors, `: "abandoned" (write), "forgotten" (write)`) {
			t.Errorf("the clean-up said %q", r.errors)
		}
		want(t, c.Ping(t.Context()), dlock.ErrClosed)
	})
}
