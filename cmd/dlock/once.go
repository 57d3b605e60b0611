package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/outage"
	"github.com/dlock/dlock/once"
)

const (
	minPeriod = time.Second
	maxPeriod = 366 * 24 * time.Hour // once.Per remembers for longer
)

// oncePer calls work unless it has succeeded in the period that dlock started in, or
// in a later one. The start decides, and not the grant, so that a wait which runs
// into the next period does not use that one up.
//
// once.Per has a lock of its own. It is taken inside the lease of the name, which
// keeps the meaning of every other flag, and of show and break.
func (r *runner) oncePer(c *dlock.Client, lease *dlock.Lease, start time.Time, signals <-chan os.Signal, work func(env string) error) error {
	var giveUp <-chan time.Time
	if r.impatient() {
		giveUp = time.After(max(time.Until(start.Add(r.wait.value)), 0) + 2*outage.Limit) // an outage reports itself first
	}
	ctx, cancel := context.WithCancel(lease.Context())
	defer cancel()

	// Until the work begins, a signal ends the wait. From then on it is the command's.
	var (
		stopped  error
		watching sync.WaitGroup
	)
	waiting, begin := context.WithCancel(ctx)
	watching.Go(func() {
		select {
		case s := <-signals:
			stopped = &interruption{signal: s.(syscall.Signal)}
		case <-giveUp:
			stopped = r.busy(nil)
		case <-waiting.Done():
			return
		}
		cancel()
	})
	endWait := func() error { begin(); watching.Wait(); return stopped }

	var status error
	_, err := once.Per(ctx, c, r.name, start.Truncate(r.period.value), func(_ context.Context, a once.Attempt) error {
		if status = endWait(); status == nil {
			status = work(fmt.Sprint("DLOCK_ATTEMPT=", a.Number))
		}
		return cmp.Or(status, lease.Err()) // a command that was told to stop may exit with 0, half done
	})
	if errors.Is(err, once.ErrNotRecorded) { // the work was done under the lock, so its exit code stands
		say("%s may run again in this period: %s", plain(r.name), reason(err))
		return nil
	}
	return cmp.Or(endWait(), status, err)
}
