package lab

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/dlock/dlock/integration/testbed"
)

// A session is one call of [Run].
type session struct {
	Plan
	books *ledger
	began time.Time
	// cores is shared out among the steps that start servers, which would otherwise
	// starve each other and the trials beside them.
	cores *semaphore.Weighted

	mu      sync.Mutex
	results *Results
}

// Run measures what the plan names, and replaces those parts of r. A job that fails
// does not stop the others. If it fails again at the end, it stays pending,
// and its error is among those returned.
func Run(ctx context.Context, p Plan, r *Results) error {
	if err := p.Validate(); err != nil {
		return err
	}
	bank, err := testbed.Start(ctx, testbed.Spec{Kind: testbed.Postgres})
	if err != nil {
		return err
	}
	defer bank.Close()
	s := &session{Plan: p, results: r, began: time.Now(), cores: semaphore.NewWeighted(int64(runtime.NumCPU()))}
	if s.books, err = openLedger(bank.DSN("")); err != nil {
		return err
	}
	defer s.books.db.Close()
	if err := s.books.create(ctx); err != nil {
		return err
	}
	all := p.remaining(r)
	machine := fmt.Sprintf("%s/%s, %d cores, %s, servers %s", runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(),
		map[bool]string{false: "in containers", true: "as local processes"}[bank.Local])
	if !strings.Contains(r.Machine, machine) { // the cells that are kept stay those of their own
		r.Machine = strings.TrimPrefix(r.Machine+"; "+machine, "; ")
	}

	var rest []*job
	for _, j := range all {
		if j.kind == costID { // alone, so that nothing else is running
			s.work(ctx, []*job{j})
		} else {
			rest = append(rest, j)
		}
	}
	if p.AfterCosts != nil {
		p.AfterCosts()
	}
	s.workAll(ctx, rest, p.Parallel)
	// Most jobs that fail were starved of processor time, so they get a quieter second try.
	s.workAll(ctx, slices.DeleteFunc(rest, func(j *job) bool { return j.failure == nil }), max(p.Parallel/3, 1))
	errs := []error{ctx.Err()}
	for _, j := range all {
		errs = append(errs, j.failure)
	}
	return errors.Join(errs...)
}

func (s *session) workAll(ctx context.Context, jobs []*job, parallel int) {
	var running sync.WaitGroup
	places := make(chan struct{}, parallel)
	for _, shift := range shifts(jobs) {
		places <- struct{}{}
		running.Go(func() { s.work(ctx, shift); <-places })
	}
	running.Wait()
}

// remaining returns the plan's jobs. A full run notes them as pending, unless it takes
// up the ones that are.
func (p Plan) remaining(r *Results) []*job {
	jobs := p.jobs()
	switch {
	case !p.full():
	case r.Commit == p.Commit && len(r.Pending) > 0:
		jobs = slices.DeleteFunc(jobs, func(j *job) bool {
			return !slices.ContainsFunc(j.parts(), func(part string) bool { return slices.Contains(r.Pending, part) })
		})
		fmt.Fprintf(p.Progress, "Resuming the run of %s. Jobs left: %d.\n", p.Commit, len(jobs))
	default:
		*r = Results{Commit: p.Commit, Costs: map[string]Cost{}, Cells: map[string]Cell{}, Road: map[string]Cell{}}
		for _, j := range jobs {
			r.Pending = append(r.Pending, j.parts()...)
		}
	}
	return jobs
}

// A stand is the servers of one shift.
type stand struct {
	bed *testbed.Setup // nil until a job needs it
	// last is the injection whose damage has not been repaired, if any.
	last *injection
}

func (s *stand) close() {
	if s.bed != nil {
		s.bed.Close()
	}
	*s = stand{}
}

// work runs jobs in turn on one set of servers, or on a new one after a job that failed.
func (s *session) work(ctx context.Context, shift []*job) {
	var servers stand
	defer servers.close()
	for _, j := range shift {
		if ctx.Err() != nil {
			return
		}
		j.session, j.failure = s, nil
		began, found := time.Now(), NewResults()
		err := j.measure(ctx, &servers, found)
		if j.report(ctx, found, time.Since(began), err); err != nil {
			servers.close()
		}
	}
}

func (j *job) report(ctx context.Context, found *Results, took time.Duration, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	for _, line := range j.results.merge(found, err == nil) {
		j.say("%s (%.0fs)", line, took.Seconds())
	}
	if err == nil {
		j.results.Pending = slices.DeleteFunc(j.results.Pending, func(part string) bool { return slices.Contains(j.parts(), part) })
	}
	if j.Save != nil {
		err = errors.Join(err, j.Save(j.results))
	}
	if err != nil {
		j.say("%-28s FAILED: %v", j.id(), err)
		j.failure = fmt.Errorf("%s: %w", j.id(), err)
	}
}

func (s *session) say(format string, args ...any) {
	fmt.Fprintf(s.Progress, "%5.0fs %s\n", time.Since(s.began).Seconds(), fmt.Sprintf(format, args...))
}

// measure puts what the job finds into found.
func (j *job) measure(ctx context.Context, servers *stand, found *Results) (err error) {
	if servers.bed == nil {
		servers.bed, err = j.start(ctx)
	}
	switch {
	case err != nil:
	case j.kind == costID:
		err = j.measureCosts(ctx, servers.bed, found)
	case j.kind == roadID:
		err = j.walkRoad(ctx, servers.bed, found)
	default:
		err = j.injectAll(ctx, servers, found)
	}
	if j.fault != nil && errors.Is(err, errors.ErrUnsupported) {
		for _, c := range j.columns {
			found.Cells[key(c, j.fault)] = Cell{Source: j.source(""), Untested: reason(err)}
		}
		return nil
	}
	return err
}

// reason returns what the testbed said that it cannot do, without its context.
func reason(err error) string {
	why, _, _ := strings.Cut(err.Error(), ": "+errors.ErrUnsupported.Error())
	parts := strings.Split(why, ": ")
	return parts[len(parts)-1]
}

func (j *job) start(ctx context.Context) (*testbed.Setup, error) {
	defer j.heavy(ctx)()
	return testbed.Start(ctx, j.spec())
}

// heavy waits for the job's turn to start servers.
func (j *job) heavy(ctx context.Context) (done func()) {
	var cores int64
	switch {
	case j.rig.is(testbed.Redis):
		return func() {}
	case j.rig.consensus():
		cores = min(2, int64(runtime.NumCPU()))
	default:
		cores = 1
	}
	if j.cores.Acquire(ctx, cores) != nil {
		return func() {} // the caller's next step fails
	}
	return func() { j.cores.Release(cores) }
}

func (s *session) source(server string) Source {
	return Source{Commit: s.Commit, Date: time.Now().UTC().Format(time.DateOnly), Server: server}
}

// maxDiscards is how often a job's fault may fail to be staged.
const maxDiscards = 2

// injectAll stages the job's fault as often as the plan says, and twice as often if the
// outcome can differ between trials, or up to four times as often until the control fails.
func (j *job) injectAll(ctx context.Context, servers *stand, found *Results) error {
	if j.cells == nil {
		j.cells = map[*column]*Cell{}
		for _, c := range j.columns {
			j.cells[c] = &Cell{Source: j.source(servers.bed.Version)}
		}
	}
	defer func() {
		for c, cell := range j.cells {
			found.Cells[key(c, j.fault)] = *cell
		}
	}()
	for discarded := 0; ; {
		in := &injection{job: j, bed: servers.bed}
		if last := servers.last; last != nil {
			if err := last.repair(ctx); err != nil {
				return err
			}
			in.number = last.number + 1
		}
		failure := in.run(ctx)
		servers.last, in.failed = in, failure != nil
		if ctx.Err() != nil || errors.Is(failure, errors.ErrUnsupported) {
			return errors.Join(failure, ctx.Err())
		}
		wanted := j.Injections
		for c, cell := range j.cells {
			if err := in.tally(ctx, c, cell, failure); err != nil {
				return err
			}
			if c.id == j.fault.control && !cell.shows(j.fault.breaks) {
				wanted = 4 * j.Injections
			} else if cell.varies() || j.fault.racy {
				wanted = max(wanted, 2*j.Injections)
			}
		}
		if failure == nil {
			j.staged++
		} else {
			discarded++
			j.say("%-28s discarded an injection: %v", j.id(), failure)
		}
		if j.staged >= wanted {
			return nil
		} else if discarded > maxDiscards {
			return fmt.Errorf("the fault could not be staged: %w", failure)
		}
	}
}

// tally adds the injection's trials of one column to its cell. Those of an injection that
// failed never count as safe, but two holders count however they came about.
func (j *injection) tally(ctx context.Context, c *column, cell *Cell, failure error) error {
	var sum Tally
	var gap span
	for _, t := range j.probes {
		if t.column == c && failure == nil {
			var grants []time.Duration
			for _, e := range t.history(j.origin) {
				grants = append(grants, e.At)
			}
			gap = longestGap(grants, j.end-j.origin)
			sum.Gap, sum.Down = gap.length().Milliseconds(), !t.did(j.settled, prober, granted)
		}
	}
	for _, t := range j.trials {
		if h := t.history(j.origin); t.column == c && (failure == nil || h.doubled()) {
			paidTwice, err := j.books.paidTwice(ctx, t.name)
			if err != nil {
				return err
			}
			sum = sum.plus(tallyOf(h, paidTwice))
			cell.Declares |= t.declares
			cell.show(h, gap)
		}
	}
	if failure != nil {
		cell.Discarded = append(cell.Discarded, strings.Join(strings.Fields(fmt.Sprintf("%.160s", failure)), " "))
	}
	if sum.Trials > 0 {
		cell.Injections = append(cell.Injections, sum)
	}
	return nil
}

// merge takes over what was found, and returns a line on each part. A cell that was
// measured gives way only to a finished measurement, or to two holders.
func (r *Results) merge(found *Results, finished bool) (lines []string) {
	line := func(key, text string) { lines = append(lines, fmt.Sprintf("%-28s %s", key, text)) }
	for id, c := range found.Costs {
		r.Costs[id] = c
		line(id+"/"+costID, fmt.Sprintf("%s alone, %d a second, p99 %s, %d of %d overtaken, doctor: %v",
			millis(c.Median), c.Rate, millis(c.P99), c.Overtaken, c.Queues, c.Findings))
	}
	for key, c := range found.Road {
		r.Road[key] = c
		line(roadID+"/"+key, c.sentence())
	}
	for key, c := range found.Cells {
		text := c.sentence()
		if finished && c.Untested == "" || c.shows(twoHolders) || r.Cells[key].Total().Trials == 0 {
			r.Cells[key] = c
		} else {
			text += " (the earlier result stays)"
		}
		if t := c.Total(); t.Gap > 0 {
			text += fmt.Sprintf("; kept %d; gap %s", t.Kept, t.gap())
		}
		line(key, text)
	}
	slices.Sort(lines)
	return lines
}
