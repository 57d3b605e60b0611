package dlock

import (
	"context"
	"errors"
)

// Do runs fn under the lock, and unlocks even if fn panics. The context that fn
// gets ends with ctx or with the lease, whichever is first.
//
// Do returns the error of Lock or of fn, joined with [ErrLost] if the lease did
// not outlast fn. A release that is slow, fails or is refused is no error,
// because a caller that retried would do the work twice. It finishes in the
// background, or is reported as [EventReleaseFailed].
func Do(ctx context.Context, l Locker, fn func(context.Context, *Lease) error) (err error) {
	if l == nil || fn == nil {
		return errors.New("dlock: Do needs a Locker and a function")
	}
	lease, err := l.Lock(ctx)
	if err != nil {
		return err
	}
	defer func() {
		if lost := lease.Unlock(); errors.Is(lost, ErrLost) && !errors.Is(err, lost) {
			err = errors.Join(err, lost)
		}
	}()

	// The lease is the parent, so that a loss reaches fn with no goroutine in between.
	work, cancel := context.WithCancelCause(lease.Context())
	defer cancel(nil)
	deadline, hasDeadline := ctx.Deadline()
	if hasDeadline {
		var stop context.CancelFunc
		work, stop = context.WithDeadline(work, deadline)
		defer stop()
	}
	defer context.AfterFunc(ctx, func() {
		if !hasDeadline || errors.Is(ctx.Err(), context.Canceled) { // a deadline reports itself
			cancel(context.Cause(ctx))
		}
	})()
	return fn(work, lease)
}
