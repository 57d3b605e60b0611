package lab

import (
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	"github.com/dlock/dlock/integration/testbed"
)

// The size of a published cell. One whose outcome varies has twice the injections.
const (
	Injections = 2
	Trials     = 5 // in each injection
)

// A Plan says what to measure.
type Plan struct {
	// Setups and Faults are lists of IDs with commas between. Empty means all. A plan
	// that names neither is a full run, and takes up one of the same Commit that was cut short.
	Setups, Faults string
	// Injections is per cell, Trials per injection, and Parallel is how many sets of servers run at once.
	Injections, Trials, Parallel int
	// Commit names the code under test.
	Commit string
	// Progress gets whole lines, from several goroutines.
	Progress io.Writer
	// AfterCosts, if set, is called before the faults begin.
	AfterCosts func()
	// Save, if set, is called with the results after each job.
	Save func(*Results) error
}

// These stand among the faults of a plan.
const (
	costID = "cost"
	roadID = "road"
)

// IDs returns what a [Plan] can name.
func IDs() (setupIDs, faultIDs []string) {
	for _, c := range columns {
		setupIDs = append(setupIDs, c.id)
	}
	for _, f := range faults {
		faultIDs = append(faultIDs, f.id)
	}
	return setupIDs, append(faultIDs, costID, roadID)
}

// Validate says what is wrong with the plan, without starting anything.
func (p Plan) Validate() error {
	if min(p.Injections, p.Trials, p.Parallel) < 1 {
		return errors.New("injections, trials and parallel must be at least 1")
	}
	setupIDs, faultIDs := IDs()
	if err := errors.Join(known("set-up", p.Setups, setupIDs), known("fault", p.Faults, faultIDs)); err != nil {
		return err
	}
	if len(p.jobs()) == 0 {
		return errors.New("none of these faults applies to these set-ups")
	}
	return nil
}

func known(kind, list string, ids []string) error {
	for _, id := range split(list) {
		if !slices.Contains(ids, id) {
			return fmt.Errorf("no %s is called %q: choose from %s", kind, id, strings.Join(ids, ", "))
		}
	}
	return nil
}

func split(list string) []string {
	return strings.Fields(strings.ReplaceAll(strings.ToLower(list), ",", " "))
}

func chosen(list, id string) bool { return len(split(list)) == 0 || slices.Contains(split(list), id) }

func (p Plan) full() bool { return len(split(p.Setups+p.Faults)) == 0 }

// A job is a fault under all of a rig's columns, their costs, or the road.
type job struct {
	*session
	kind    string // a fault's ID, costID or roadID
	rig     *rig
	fault   *fault // nil unless kind names one
	columns []*column
	failure error // of its latest try
	// A second try adds to the cells of the first, so that nothing that was seen is lost.
	cells  map[*column]*Cell
	staged int
}

func (j *job) id() string { return j.rig.id + "/" + j.kind }

// parts names what the job measures, as in [Results.Pending].
func (j *job) parts() (parts []string) {
	for _, c := range j.columns {
		parts = append(parts, c.id+"/"+j.kind)
	}
	return parts
}

// jobs returns each rig's faults in an order of its own, so that those which take the
// most processor time do not all come at once.
func (p Plan) jobs() (jobs []*job) {
	add := func(r *rig, kind string, f *fault, applies func(*column) bool) {
		j := &job{kind: kind, rig: r, fault: f}
		for _, c := range columns {
			if c.rig == r && chosen(p.Setups, c.id) && applies(c) {
				j.columns = append(j.columns, c)
			}
		}
		if chosen(p.Faults, kind) && j.columns != nil {
			jobs = append(jobs, j)
		}
	}
	for _, r := range rigs {
		add(r, costID, nil, (*column).probed)
	}
	add(oneRedis, roadID, nil, func(c *column) bool { return c.id == "redis" })
	for turn := range faults {
		for i, r := range rigs {
			f := faults[(turn+5*i)%len(faults)]
			add(r, f.id, f, func(c *column) bool { return f.meaningless(c) == "" })
		}
	}
	return jobs
}

// spec says how the job's servers are started.
func (j *job) spec() testbed.Spec {
	spec := j.rig.spec
	if j.fault != nil && j.fault.adapt != nil {
		j.fault.adapt(&spec)
	}
	return spec
}

// shifts groups the jobs that can follow each other on the same servers, the longest
// group first. Starting servers takes more processor time than any trial.
func shifts(jobs []*job) (all [][]*job) {
	for _, j := range jobs {
		i := slices.IndexFunc(all, func(shift []*job) bool {
			return len(shift) < longestShift && shift[0].rig == j.rig && reflect.DeepEqual(shift[0].spec(), j.spec())
		})
		if i < 0 {
			i, all = len(all), append(all, nil)
		}
		all[i] = append(all[i], j)
	}
	slices.SortStableFunc(all, func(a, b []*job) int { return len(b) - len(a) })
	return all
}

// longestShift keeps one slow rig from holding up the end of a run.
const longestShift = 8
