package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/internal/onceopt"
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
func (r *runner) oncePer(c *dlock.Client, lease *dlock.Lease, start time.Time, signals <-chan os.Signal, work func(h hold, env string) error) error {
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
			cancel()
		case <-waiting.Done():
		}
	})
	endWait := func() error { begin(); watching.Wait(); return stopped }

	var status, lost error
	_, err := once.Per(ctx, c, r.name, start.Truncate(r.period.value), func(ctx context.Context, a once.Attempt) error {
		both := nested{lease, a.Lease, ctx}
		if status = endWait(); status == nil {
			status = work(both, fmt.Sprint("DLOCK_ATTEMPT=", a.Number))
		}
		lost = both.Err()
		return cmp.Or(status, lost) // a command that was told to stop may exit with 0, half done
	}, func(o *onceopt.Options) error {
		o.Lock = r.waitOptions(start.Add(r.wait.value))
		return nil
	})
	switch {
	case errors.Is(err, once.ErrNotRecorded) && !errors.Is(err, dlock.ErrLost): // the work was done under the lock, so its exit code stands
		say("%s may run again in this period: %s", plain(r.name), reason(err))
		return nil
	case lost != nil:
		return fmt.Errorf("%s: %w", plain(r.name), lost)
	case errors.Is(err, dlock.ErrBusy):
		err = r.busy(err)
	}
	return cmp.Or(endWait(), status, err)
}

// nested is a hold that lasts while two leases do. Its token is the outer one's.
type nested struct {
	*dlock.Lease
	inner *dlock.Lease
	ctx   context.Context // ends with either
}

func (n nested) Context() context.Context { return n.ctx }

func (n nested) Err() error { return cmp.Or(n.Lease.Err(), n.inner.Err()) }

func (n nested) ValidUntil() time.Time {
	return slices.MinFunc([]time.Time{n.Lease.ValidUntil(), n.inner.ValidUntil()}, time.Time.Compare)
}

// period is the flag --once-per, for which people reach for calendar units.
type period struct{ duration }

var months = regexp.MustCompile(`^\s*\d+M\s*$`) // as systemd reads it; a duration would be minutes

func (p *period) Set(text string) error {
	if months.MatchString(text) || p.duration.Set(text) != nil {
		return errors.New("want a duration in h, m or s, such as 15m; a job that runs daily, weekly or monthly takes 24h")
	}
	return nil
}
