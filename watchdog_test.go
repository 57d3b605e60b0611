package dlock_test

import (
	"context"
	"errors"
	"runtime"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dlock/dlock"
)

func TestOneLoopRenewsEveryLock(t *testing.T) {
	inWorld(t, func(w world) {
		synctest.Wait()
		before := runtime.NumGoroutine()
		var leases []*dlock.Lease
		for i := range 1000 {
			leases = append(leases, w.lock(w.client.Mutex(strconv.Itoa(i))))
		}
		time.Sleep(10 * period)
		synctest.Wait()
		if grown, calls := runtime.NumGoroutine()-before, w.link.count("Renew"); grown > 10 || calls != 10 {
			w.Errorf("%d more goroutines and %d renewals in 10 periods", grown, calls)
		}
		for _, lease := range leases {
			w.must(lease.Unlock())
		}
	})
}

func TestShortOutageCostsNothing(t *testing.T) {
	for name, outage := range map[string]fault{"refused": refuse, "silent": hang} {
		for phase := time.Duration(0); phase < period; phase += 333 * time.Millisecond {
			inWorld(t, func(w world) {
				lease := w.lock(w.client.Mutex("a"))
				time.Sleep(period + phase)
				w.link.inject(outage)
				time.Sleep(period - time.Millisecond)
				w.link.heal()
				time.Sleep(ttl)
				if err := lease.Unlock(); err != nil {
					w.Errorf("%s from %v: %v", name, phase, err)
				}
			})
		}
	}
}

func TestCutOffHolderIsToldAGraceBeforeTheRival(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		w.link.inject(hang)
		<-lease.Context().Done()
		w.at(ttl-grace, "told")
		w.is(context.Cause(lease.Context()), dlock.ErrLost)

		w.link.heal() // neither a renewal nor the clean-up may now change the grace period
		w.lock(w.rival.Mutex("a"))
		w.at(ttl, "rival granted")
		w.is(lease.Unlock(), dlock.ErrLost)
		w.entries("a", 1)
	})
}

func TestLateRenewalRevivesNothing(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		w.link.inject(slowReply(2*period), "Renew")
		time.Sleep(ttl + time.Second)
		w.is(lease.Err(), dlock.ErrLost)
		if until := lease.ValidUntil().Sub(w.start); until != ttl {
			w.Errorf("valid until %v, want %v", until, ttl)
		}
		w.link.heal()
		time.Sleep(2 * period)
	})
}

func TestSlowRenewalsStillCount(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		w.link.inject(slowReply(ttl/4), "Renew")
		time.Sleep(5 * ttl)
		w.must(lease.Unlock())
		w.link.heal()
		time.Sleep(period)
	})
}

func TestDeletedHolderIsToldAtTheNextRenewal(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		w.must(w.rival.ForceBreak(w.Context(), "a"))
		<-lease.Context().Done()
		w.at(period, "told")
		if time.Now().Before(lease.ValidUntil()) {
			w.Error("ValidUntil still promises exclusion")
		}
	})
}

func TestBreakGivesTheGracePeriod(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		broken := make(chan error)
		go func() { broken <- w.rival.Break(w.Context(), "a") }()
		<-lease.Context().Done()
		w.at(period, "told")
		w.lock(w.rival.Mutex("a"))
		w.at(period+grace, "rival granted")
		w.must(<-broken)
	})
}

func TestLostWakeUpCostsOnePeriod(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.rival.Mutex("a"))
		w.link.inject(hang, "Wait")
		time.AfterFunc(time.Second, func() { _ = lease.Unlock() })
		w.lock(w.client.Mutex("a"))
		w.at(period, "granted")
	})
}

func TestMaxHold(t *testing.T) {
	for _, limit := range []time.Duration{time.Second, 3 * ttl} {
		inWorld(t, func(w world) {
			lease := w.lock(w.client.Mutex("a", dlock.MaxHold(limit)))
			<-lease.Context().Done()
			w.at(limit, "told")
			w.is(lease.Err(), dlock.ErrLost)
			w.lock(w.rival.Mutex("a"))
			w.at(limit+grace, "rival granted")
		})
	}
}

func TestLosingOneNameFreesTheOthers(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Multi("a", "b"))
		w.must(w.rival.ForceBreak(w.Context(), "b"))
		w.lock(w.rival.Mutex("a"))
		w.at(period+grace, "rival granted")
		w.is(lease.Err(), dlock.ErrLost)
	})
}

func TestNothingTakesBackValidUntil(t *testing.T) {
	for _, end := range []func(world, *dlock.Lease){
		func(w world, _ *dlock.Lease) { go func() { _ = w.rival.Break(w.Context(), "a") }() },
		func(w world, outer *dlock.Lease) {
			inner, err := w.client.Mutex("a", dlock.Reentrant(), dlock.MaxHold(time.Second)).Lock(outer.Context())
			w.must(errors.Join(err, inner.Unlock()))
		},
	} {
		inWorld(t, func(w world) {
			lease := w.lock(w.client.Mutex("a"))
			promised := lease.ValidUntil()
			end(w, lease)
			w.lock(w.rival.Mutex("a"))
			w.at(promised.Sub(w.start), "rival granted")
			if w.is(lease.Err(), dlock.ErrLost); !lease.ValidUntil().Equal(promised) {
				w.Errorf("ValidUntil moved by %v", lease.ValidUntil().Sub(promised))
			}
		})
	}
}

func TestARenewalSlowerThanItsPeriodStillCounts(t *testing.T) {
	inWorld(t, func(w world) {
		lease := w.lock(w.client.Mutex("a"))
		w.link.inject(func(ctx context.Context, apply func()) error {
			apply()
			select {
			case <-time.After(period * 5 / 4):
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		}, "Renew")
		time.Sleep(3 * ttl)
		w.must(lease.Unlock())
	})
}

// A lease gets its timer and its context late, and that must not show.
func TestALeaseEndsOnTimeWheneverItBegan(t *testing.T) {
	for began := time.Duration(0); began < ttl; began += ttl / 13 {
		inWorld(t, func(w world) {
			w.link.inject(hang, "Renew")
			time.Sleep(began)
			watched, ignored := w.lock(w.client.Mutex("a")), w.lock(w.client.Mutex("b"))
			<-watched.Context().Done()
			w.at(began+ttl-grace, "the lease ended")
			if synctest.Wait(); w.client.Stats().Held != 0 {
				w.Fatal("a lease that nobody looks at has not ended")
			}
			w.is(context.Cause(ignored.Context()), dlock.ErrLost)
		})
	}
}
