package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/dlock/dlock/integration/testbed"
)

// The road leads from the first lock that anyone writes on Redis to a correct one. Each
// scene is played twice: with the step that it breaks, and with the next, which cures it.

type roadStep struct {
	id, title string
	lock      *naive // nil for dlock
}

var roadSteps = []roadStep{
	{"setnx", "SETNX", &bareSetNX},
	{"expire", "SETNX, then EXPIRE", &naive{expiry: separateExpiry}},
	{"set-px", "SET NX PX, and DEL", &naive{expiry: atomicExpiry}},
	{"get-del", "GET, then DEL", &naive{expiry: atomicExpiry, release: twoStepRelease}},
	{"script", "A release script", &fixedLease},
	{"watchdog", "A watchdog: dlock", nil},
}

// A scene is what befalls worker A. The one at index i breaks the step at i.
type scene struct {
	id, title string
	breaks    outcome
	mishap    mishap
}

type mishap int

const (
	diesHolding mishap = iota
	diesLocking
	pausesBeforeRelease
	pausesInRelease
	worksSlowly
)

var scenes = []scene{
	{"crash", "A dies while it holds", noLock, diesHolding},
	{"half", "A dies after its first command", noLock, diesLocking},
	{"late", "A's release is late", twoHolders, pausesBeforeRelease},
	{"split", "A pauses before its last command", twoHolders, pausesInRelease},
	{"slow", "A's work outlasts the lease", twoHolders, worksSlowly},
}

const (
	roadLease = 2 * time.Second
	// roadWork is how long B and C hold the lock, well within their leases.
	roadWork = roadLease * 6 / 10
	// roadPause ends while B holds the lock that A has let expire.
	roadPause = roadLease * 13 / 10
)

func roadKey(s scene, step roadStep) string { return s.id + "/" + step.id }

// walkRoad gives every trial a mishap of its own, so that each is an injection.
func (j *job) walkRoad(ctx context.Context, bed *testbed.Setup, found *Results) error {
	t := columnByID("redis").target(bed, roadLease)
	t.dial = bed.DialDirect
	for i, s := range scenes {
		for _, step := range roadSteps[i : i+2] {
			histories := make([]history, 2*j.Injections*j.Trials)
			var all errgroup.Group
			for n := range histories {
				all.Go(func() (err error) { histories[n], err = s.play(ctx, step, &t); return err })
			}
			if err := all.Wait(); err != nil {
				return err
			}
			cell := Cell{Source: j.source(bed.Version)}
			var sum Tally
			for _, h := range histories {
				sum = sum.plus(tallyOf(h, nil))
				cell.show(h, span{})
			}
			sum.Endless = 0 // these holders end their own work
			cell.Injections = []Tally{sum}
			found.Road[roadKey(s, step)] = cell
		}
	}
	return nil
}

func (s roadStep) open(t *target, before func(command) bool) (locker, error) {
	if s.lock == nil {
		return openMutex(t)
	}
	lock := *s.lock
	lock.before = before
	return lock.open(t)
}

// play has B ask once A has the lock, and C once A has released it. A client that
// dies sends nothing more.
func (s scene) play(ctx context.Context, step roadStep, t *target) (history, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*roadLease)
	defer cancel()
	run := &trial{name: rand.Text()}
	a, err := step.open(t, func(c command) bool {
		if s.mishap == pausesInRelease && c == deleteCommand {
			run.pause(ctx)
		}
		return s.mishap != diesLocking
	})
	if err != nil {
		return nil, err
	}
	defer a.close()
	h, err := a.lock(ctx, run.name)
	if err != nil {
		return nil, err
	}
	origin := now()
	stopWork := run.work("A", h)
	var rivals errgroup.Group
	rivals.Go(func() error { return run.rival(ctx, "B", step, t) })

	if s.mishap == diesHolding || s.mishap == diesLocking {
		stopWork()
		run.record("A", killed)
	} else {
		if s.mishap == worksSlowly {
			sleep(ctx, roadLease*3/2)
		}
		stopWork()
		if s.mishap == pausesBeforeRelease {
			run.pause(ctx)
		}
		h.unlock()
		run.record("A", released)
		if s.mishap != worksSlowly {
			rivals.Go(func() error { return run.rival(ctx, "C", step, t) })
		}
	}
	err = rivals.Wait()
	return run.history(origin), err
}

func (t *trial) pause(ctx context.Context) {
	t.record("A", frozen)
	sleep(ctx, roadPause)
	t.record("A", thawed)
}

// work records who's belief in h until stop is called.
func (t *trial) work(who string, h *hold) (stop func()) {
	t.record(who, granted)
	return watch(h, func(e event) {
		e.Who = who
		t.add(report{Event: e})
	})
}

func (t *trial) rival(ctx context.Context, who string, step roadStep, to *target) error {
	l, err := step.open(to, nil)
	if err != nil {
		return err
	}
	defer l.close()
	t.record(who, asked)
	h, err := l.lock(ctx, t.name)
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		t.record(who, gaveUp)
		return nil
	} else if err != nil {
		return err
	}
	stop := t.work(who, h)
	sleep(ctx, roadWork)
	stop()
	h.unlock()
	return nil
}
