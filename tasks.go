package dlock

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/dlock/dlock/internal/warm"
)

// A counter counts unfinished things for Close. Unlike a WaitGroup, it can be
// waited for with a time limit, and while it rises from zero.
type counter struct {
	n    atomic.Int64
	zero atomic.Pointer[chan struct{}] // set while someone waits
}

func (c *counter) add(delta int64) {
	if c.n.Add(delta) != 0 || c.zero.Load() == nil {
		return
	}
	if zero := c.zero.Swap(nil); zero != nil {
		close(*zero)
	}
}

// drain waits a short time for the count to be zero. Only one goroutine may call it.
func (c *counter) drain() {
	for limit := time.After(answerTime); ; {
		zero := make(chan struct{})
		if c.zero.Store(&zero); c.n.Load() == 0 {
			return
		}
		select {
		case <-zero: // perhaps for a zero from before the call
		case <-limit:
			return
		}
	}
}

// tasks are a client's goroutines.
type tasks struct {
	counter
	pool *warm.Pool
}

// run counts fn while it runs on another goroutine.
func (t *tasks) run(fn func()) {
	t.add(1)
	t.pool.Go(func() {
		defer t.add(-1)
		fn()
	})
}

// maxSideBySide bounds the goroutines of one piece of work on many tickets.
const maxSideBySide = 256

// sideBySide calls fn for the items concurrently, and returns the first error.
// It starts no more calls after one has failed.
func sideBySide[T any](items []T, fn func(T) error) error {
	var next atomic.Int64
	var failure atomic.Pointer[error]
	var workers sync.WaitGroup
	for range min(len(items), maxSideBySide) {
		workers.Go(func() {
			for i := next.Add(1); i <= int64(len(items)) && failure.Load() == nil; i = next.Add(1) {
				if err := fn(items[i-1]); err != nil {
					failure.CompareAndSwap(nil, &err)
				}
			}
		})
	}
	workers.Wait()
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
