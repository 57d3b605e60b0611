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
	mu   sync.Mutex
	n    int
	zero chan struct{} // set while someone waits
}

func (c *counter) add(delta int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.n += delta; c.n == 0 && c.zero != nil {
		close(c.zero)
		c.zero = nil
	}
}

// drain waits a short time for the count to be zero. Only one goroutine may call it.
func (c *counter) drain() {
	zero := make(chan struct{})
	c.mu.Lock()
	c.zero = zero
	c.mu.Unlock()
	c.add(0)
	select {
	case <-zero:
	case <-time.After(answerTime):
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
