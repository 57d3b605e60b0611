package conformance

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dlock/dlock"
)

func contextCases() []testCase {
	return slices.Concat(
		testCase{name: "WaitOutlastsOutage", run: waitOutlastsOutage, lapses: true}.only(writer),
		testCase{name: "DoReportsLoss", run: doReportsLoss, lapses: true}.only(writer),
		testCase{name: "DeadlineInSilence", run: deadlineInSilence}.on(writer, reader),
		testCase{name: "BoundsWaitNotHold", run: boundsWaitNotHold, lapses: true}.only(writer),
		testCase{name: "FinishedContextLoses", run: finishedContextLoses}.only(writer),
		testCase{name: "MaxWait", run: maxWait}.only(writer),
		testCase{name: "MaxHold", run: maxHold}.only(writer),
		testCase{name: "DoUnlocks", run: doUnlocks}.only(writer),
		testCase{name: "DoIgnoresSlowRelease", run: doIgnoresSlowRelease}.only(writer),
	)
}

func finishedContextLoses(e *env) {
	p := e.client()
	ctx, cancel := context.WithCancel(e.ctx)
	cancel()
	for _, l := range []dlock.Locker{p.writer(), p.reader()} {
		e.start(ctx, l).fails(prompt, context.Canceled)
		_, err := e.try(ctx, l)
		e.is(err, context.Canceled, "TryLock with a finished context")
	}
	e.free(p)
}

func boundsWaitNotHold(e *env) {
	type key struct{}
	a, b := e.client(), e.client()
	attempt := e.start(context.WithValue(e.ctx, key{}, "kept"), a.subject())
	lease := attempt.granted(prompt)
	attempt.cancel()
	e.renewed(lease)
	if lease.Context().Value(key{}) != "kept" {
		e.fatalf("the lease's context lacks the caller's values")
	}
	e.busy(b.rival())
	e.unlock(lease)
}

// One call is already waiting when the network goes silent, and one starts after.
func deadlineInSilence(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	waiter := b.queue(b.subject())
	b.silence()
	waiter.giveUp()
	ctx, cancel := context.WithTimeout(e.ctx, settle)
	defer cancel()
	e.start(ctx, b.subject()).fails(settle+prompt, context.DeadlineExceeded)

	b.heal()
	e.unlock(lease)
	e.unlock(e.start(e.ctx, a.rival()).granted(e.lapse()))
	b.works()
}

func waitOutlastsOutage(e *env) {
	p := e.client()
	p.refuse()
	attempt := e.start(e.ctx, p.subject())
	e.sleep(e.ttl() * 5 / 4)
	attempt.pending()
	p.heal()
	e.unlock(attempt.granted(e.recovery()))
}

func maxWait(e *env) {
	a, b := e.client(), e.client()
	lease := e.lock(a.rival())
	began := time.Now()
	attempt := e.start(e.ctx, b.subject(dlock.MaxWait(2*settle)))
	attempt.fails(tryTime+prompt, dlock.ErrBusy)
	if waited := attempt.at.Sub(began); waited < 2*settle {
		e.fatalf("MaxWait(%v) gave up after %v", 2*settle, waited)
	}
	attempt = b.queue(b.subject(dlock.MaxWait(time.Hour)))
	e.unlock(lease)
	attempt.granted(prompt)
}

func maxHold(e *env) {
	a, b := e.client(), e.client()
	began := time.Now()
	lease := e.lock(a.subject(dlock.MaxHold(2 * settle)))
	next := e.start(e.ctx, b.rival())
	e.await(lease.Context().Done(), 2*settle+prompt, "the hold to end")
	if held := time.Since(began); held < 2*settle {
		e.fatalf("MaxHold(%v) ended the hold after %v", 2*settle, held)
	}
	next.succeeds(lease, prompt)
	e.is(e.release(lease), dlock.ErrLost, "Unlock after MaxHold")
}

func (e *env) do(ctx context.Context, l dlock.Locker, fn func(context.Context) error) error {
	return e.bounded(e.recovery(), "Do", func() error {
		return dlock.Do(ctx, l, func(ctx context.Context, _ *dlock.Lease) error { return fn(ctx) })
	})
}

func doUnlocks(e *env) {
	a, b := e.client(), e.client()
	errWork := errors.New("the work failed")
	e.is(e.do(e.ctx, a.subject(), func(context.Context) error { e.busy(b.rival()); return errWork }), errWork, "Do")
	e.free(b)

	ctx, cancel := context.WithCancel(e.ctx)
	defer cancel()
	e.must(e.do(ctx, a.subject(), func(ctx context.Context) error {
		cancel()
		e.await(ctx.Done(), prompt, "the work's context to end with the caller's")
		e.busy(b.rival()) // the work has not returned yet
		return nil
	}), "Do")
	e.free(b)

	e.is(e.bounded(prompt, "Do", func() (err error) {
		defer func() { err, _ = recover().(error) }()
		return dlock.Do(e.ctx, a.subject(), func(context.Context, *dlock.Lease) error { panic(errWork) })
	}), errWork, "the panic out of Do")
	e.free(b)
}

func doReportsLoss(e *env) {
	p := e.client()
	e.is(e.do(e.ctx, p.subject(), func(ctx context.Context) error {
		p.silence()
		e.await(ctx.Done(), e.lapse(), "the work's context to end with the lease")
		return nil
	}), dlock.ErrLost, "Do")
}

func doIgnoresSlowRelease(e *env) {
	a, b := e.client(), e.client()
	e.must(e.do(e.ctx, a.subject(), func(context.Context) error { a.silence(); return nil }), "Do, whose work was done")
	a.heal()
	e.start(e.ctx, b.rival()).granted(e.lapse())
}
