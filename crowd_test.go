package dlock_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
)

func TestOnlyAWriterThatComesBackToItsOwnCrowdIsUnhurried(t *testing.T) {
	lockA := func(w world) { w.begin(w.client.Mutex("a")) }
	for name, c := range map[string]struct {
		waiting, quit int
		pause         time.Duration
		ask           func(world)
		want          int
	}{
		"behind two":      {2, 0, 0, lockA, 1},
		"behind one":      {1, 0, 0, lockA, 0},
		"after some quit": {1, 3, 0, lockA, 0},
		"later":           {2, 0, time.Second, lockA, 0},
		"once they have had their turns": {0, 0, 0, func(w world) {
			lease := w.lock(w.client.Mutex("a"))
			for range 3 {
				go func() {
					_ = dlock.Do(w.Context(), w.client.Mutex("a"), func(context.Context, *dlock.Lease) error { return nil })
				}()
			}
			synctest.Wait()
			w.must(lease.Unlock())
			synctest.Wait()
			lockA(w)
		}, 0},
		"another name": {2, 0, 0, func(w world) { w.begin(w.client.Mutex("b")) }, 0},
		"a reader":     {2, 0, 0, func(w world) { w.begin(w.client.RWMutex("a").RLocker()) }, 0},
		"a try": {2, 0, 0, func(w world) {
			_, err := w.client.Mutex("a").TryLock(w.Context())
			w.is(err, dlock.ErrBusy)
		}, 0},
	} {
		inWorldOver(t, newAble, func(w world) {
			lease := w.lock(w.client.Mutex("a"))
			for range c.waiting {
				lockA(w)
			}
			for range c.quit {
				ctx, cancel := context.WithTimeout(w.Context(), time.Second)
				_, err := w.client.Mutex("a").Lock(ctx)
				cancel()
				w.is(err, context.DeadlineExceeded)
			}
			synctest.Wait()
			w.must(lease.Unlock())
			time.Sleep(c.pause)
			c.ask(w)
			if synctest.Wait(); w.link.count("Unhurried") != c.want {
				w.Errorf("%s: %d requests were unhurried, want %d", name, w.link.count("Unhurried"), c.want)
			}
		})
	}
}
