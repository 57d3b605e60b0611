package lab

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"time"

	"github.com/dlock/dlock"
)

// Results is all that the lab has measured. It holds counts and times, and no verdicts.
type Results struct {
	Machine string `json:"machine"`
	// Pending lists the jobs that a full run of Commit has yet to finish.
	Commit  string   `json:"commit"`
	Pending []string `json:"pending,omitempty"`
	// Costs is by column, Cells by "column/fault", and Road by "scene/step".
	Costs map[string]Cost `json:"costs"`
	Cells map[string]Cell `json:"cells"`
	Road  map[string]Cell `json:"road"`
}

// Source says what a measurement was made on.
type Source struct {
	Commit string `json:"commit"`
	Date   string `json:"date"`
	Server string `json:"server"` // its version
	// Declares is what dlock's client said of the servers.
	Declares dlock.Guarantees `json:"declares,omitempty"`
}

// A Cell is one column under one fault.
type Cell struct {
	Source
	// Untested says why the fault cannot be injected into these servers, or on this machine.
	Untested string `json:"untested,omitempty"`
	// Discarded has the reason for each injection that was not staged as intended.
	Discarded  []string `json:"discarded,omitempty"`
	Injections []Tally  `json:"injections,omitempty"`
	// Timeline is the worst trial, and Gap the prober's longest in that injection, in milliseconds.
	Timeline history  `json:"timeline,omitempty"`
	Gap      [2]int64 `json:"gap,omitzero"`
}

// A Tally counts trials by what happened in them. Times are the longest, in milliseconds.
type Tally struct {
	Trials  int `json:"trials"`
	Doubled int `json:"doubled,omitempty"` // two workers believed that they held the lock
	Endless int `json:"endless,omitempty"` // and neither was ever told
	Stuck   int `json:"stuck,omitempty"`   // B never got the lock
	Kept    int `json:"kept,omitempty"`    // A had it to itself through the fault
	Fell    int `json:"fell,omitempty"`    // the later holder's token was not the higher
	Wronged int `json:"wronged,omitempty"` // fence.Tx refused the later holder

	PaidTwice map[defence]int `json:"paid_twice,omitempty"`
	FellBy    int64           `json:"fell_by,omitempty"`
	Overlap   int64           `json:"overlap,omitempty"`
	// Gap is how long the prober could lock no free name, and Down that it never could again.
	Gap  int64 `json:"gap,omitempty"`
	Down bool  `json:"down,omitempty"`
}

func tallyOf(h history, paidTwice []defence) Tally {
	count := func(is bool) int {
		if is {
			return 1
		}
		return 0
	}
	by, fell := h.fell()
	t := Tally{
		Trials: 1, Doubled: count(h.doubled()), Endless: count(h.endless()), Stuck: count(h.stuck()), Kept: count(h.kept()),
		Fell: count(fell), FellBy: by * int64(count(fell)), Wronged: count(h.wronged()),
		Overlap: h.overlap().length().Milliseconds(), PaidTwice: map[defence]int{},
	}
	for _, d := range paidTwice {
		t.PaidTwice[d] = 1
	}
	return t
}

func (t Tally) plus(o Tally) Tally {
	sum := Tally{
		Trials: t.Trials + o.Trials, Doubled: t.Doubled + o.Doubled, Endless: t.Endless + o.Endless, Stuck: t.Stuck + o.Stuck,
		Kept: t.Kept + o.Kept, Fell: t.Fell + o.Fell, Wronged: t.Wronged + o.Wronged, PaidTwice: map[defence]int{},
		FellBy: max(t.FellBy, o.FellBy), Overlap: max(t.Overlap, o.Overlap), Gap: max(t.Gap, o.Gap), Down: t.Down || o.Down,
	}
	maps.Copy(sum.PaidTwice, t.PaidTwice)
	for d, n := range o.PaidTwice {
		sum.PaidTwice[d] += n
	}
	return sum
}

// Total adds up the cell's injections.
func (c Cell) Total() (sum Tally) {
	for _, t := range c.Injections {
		sum = sum.plus(t)
	}
	return sum
}

// varies means that something happened in some trials, and not in others.
func (c Cell) varies() bool {
	t := c.Total()
	counts := slices.AppendSeq([]int{t.Doubled, t.Stuck, t.Kept, t.Fell}, maps.Values(t.PaidTwice))
	return slices.ContainsFunc(counts, func(n int) bool { return n > 0 && n < t.Trials })
}

// show makes h the cell's timeline, if it is the worst so far.
func (c *Cell) show(h history, gap span) {
	if c.Timeline == nil || h.harm() > c.Timeline.harm() {
		c.Timeline, c.Gap = h, [2]int64{gap.from.Milliseconds(), gap.to.Milliseconds()}
	}
}

// harm orders trials: by their overlap, then by a token that fell, a lock that never
// came back, and a hold that was lost.
func (h history) harm() time.Duration {
	harm := h.overlap().length()
	_, fell := h.fell()
	for i, bad := range []bool{!h.kept(), h.stuck(), fell, h.doubled()} {
		if bad {
			harm += time.Hour << i
		}
	}
	return harm
}

func key(c *column, f *fault) string { return c.id + "/" + f.id }

// NewResults returns results with nothing measured.
func NewResults() *Results {
	return &Results{Costs: map[string]Cost{}, Cells: map[string]Cell{}, Road: map[string]Cell{}}
}

// Load reads results that [Results.Save] wrote.
func Load(path string) (*Results, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	r := NewResults()
	if err := json.Unmarshal(data, r); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

var lineStart = regexp.MustCompile(`"[a-z0-9/-]+":\{"commit"`)

// Save writes JSON with one cell to a line. An interruption leaves the old file whole.
func (r *Results) Save(path string) error {
	var data bytes.Buffer
	if err := json.NewEncoder(&data).Encode(r); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", lineStart.ReplaceAll(data.Bytes(), []byte("\n$0")), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
