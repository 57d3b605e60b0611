package dlock

import (
	"context"
	"fmt"
)

const maxPermits = 10_000

// Semaphore admits a number of holders, in order of arrival, each with a lease
// of its own. It excludes readers and writers of the same name.
type Semaphore struct{ lock lock }

// Semaphore returns the lock on name that admits n holders, from 1 to 10,000.
// While the name is in use, a client that asks for another n gets an error. On
// RedLock, where it would be unsound, taking it returns [errors.ErrUnsupported].
func (c *Client) Semaphore(name string, n int, opts ...LockOption) *Semaphore {
	l := c.newLock(Permit, name)
	l.permits = n
	if n < 1 || n > maxPermits {
		l.err = fmt.Errorf("dlock: a semaphore has from 1 to %d permits, not %d", maxPermits, n)
	}
	return &Semaphore{l.with(opts)}
}

// Lock waits for a permit. See [Locker].
func (s *Semaphore) Lock(ctx context.Context) (*Lease, error) { return s.lock.wait(ctx) }

// TryLock takes a permit if one is free. See [Locker].
func (s *Semaphore) TryLock(ctx context.Context) (*Lease, error) { return s.lock.try(ctx) }
