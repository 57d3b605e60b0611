package lab

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"time"
)

// Results is all that the lab has measured. It holds records, and no verdicts.
type Results struct {
	Machine string `json:"machine"`
	// Costs is by set-up, and Cells by "set-up/fault".
	Costs map[string]Cost `json:"costs"`
	Cells map[string]Cell `json:"cells"`
}

// Cost is what a set-up takes to run, and how fast it grants a free lock.
type Cost struct {
	Version      string `json:"version"`
	Servers      int    `json:"servers"`
	Sentinels    int    `json:"sentinels"`
	Declares     string `json:"declares"`
	MedianMicros int64  `json:"median_us"`
	P99Micros    int64  `json:"p99_us"`
}

// A Cell is one set-up under one fault.
type Cell struct {
	Date string `json:"date"`
	// NotInjected says why this machine could not inject the fault.
	NotInjected string `json:"not_injected,omitempty"`
	// Discarded has the reason for each attempt that was not staged as intended.
	Discarded []string `json:"discarded,omitempty"`
	Wanted    int      `json:"wanted"`
	Trials    []Trial  `json:"trials"`
}

// A Trial is the record of one injection.
type Trial struct {
	Events history `json:"events"`
	// Balances is what each defence's copy of the account ended with.
	Balances map[string]int `json:"balances"`
}

func key(s setup, f fault) string { return s.id + "/" + f.id }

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

// NewResults returns results with nothing measured.
func NewResults() *Results { return &Results{Costs: map[string]Cost{}, Cells: map[string]Cell{}} }

var lineStart = regexp.MustCompile(`"[a-z/-]+":\{"(version|date)"|\{"events"`)

// Save writes JSON with one trial to a line.
func (r *Results) Save(path string) error {
	var data bytes.Buffer
	if err := json.NewEncoder(&data).Encode(r); err != nil {
		return err
	}
	return os.WriteFile(path, lineStart.ReplaceAll(data.Bytes(), []byte("\n$0")), 0o644)
}

// controls are cells that are known to be unsafe. A lab that sees one holder
// there is blind, and its other verdicts are worth nothing.
var controls = []string{"redis/restart", "redis/clock", "sentinel/isolated", "sentinel-ack/lag", "redlock/restart", "redlock/clock", "etcd/frozen"}

// Check returns an error for each broken guarantee, and each sign that the lab
// itself has failed.
func (r *Results) Check() error {
	var errs []error
	for _, s := range setups {
		for _, f := range faults {
			c, measured := r.Cells[key(s, f)]
			if !measured || c.NotInjected != "" {
				continue
			}
			fail := func(failed bool, why string) {
				if failed {
					errs = append(errs, fmt.Errorf("%s: %s", key(s, f), why))
				}
			}
			fail(len(c.Trials) < c.Wanted, fmt.Sprintf("too few trials could be staged: %q", c.Discarded))
			fail(c.promised(f) && c.Doubled()+c.Overdrawn(lockAlone) > 0, "two holders, against a declared guarantee")
			fail(c.promised(f) && c.misordered() > 0, "a later holder did not have a higher token")
			fail(c.Overdrawn(fencing) > 0, "fencing let the account be overdrawn")
			fail(c.stuck() > 0 && (f.id != "gone" || c.promised(f)), "the lock never came back")
			fail(slices.Contains(controls, key(s, f)) && c.Doubled() == 0, "the lab missed a failure that is known to be there")
		}
	}
	return errors.Join(errs...)
}

// promised means that the client itself declared a guarantee that covers f.
func (c Cell) promised(f fault) bool {
	return c.count(func(t Trial) bool {
		e, _ := t.Events.find("A", ready)
		return e.Declares.Has(f.covered)
	}) > 0
}

// Doubled counts the trials in which two workers believed that they held the lock.
func (c Cell) Doubled() int {
	return c.count(func(t Trial) bool { return t.Events.overlap().length() > 0 })
}

// Overdrawn counts the trials in which a defence's copy of the account paid twice.
func (c Cell) Overdrawn(defence string) int {
	return c.count(func(t Trial) bool { return t.Balances[defence] < 0 })
}

func (c Cell) stuck() int { return c.count(func(t Trial) bool { return t.Events.stuck() }) }

func (c Cell) misordered() int { return c.count(func(t Trial) bool { return !t.Events.tokensRose() }) }

func (c Cell) count(is func(Trial) bool) (n int) {
	for _, t := range c.Trials {
		if is(t) {
			n++
		}
	}
	return n
}

// sorted returns one measure of each trial, the least first.
func (c Cell) sorted(measure func(history) time.Duration) []time.Duration {
	var all []time.Duration
	for _, t := range c.Trials {
		all = append(all, measure(t.Events))
	}
	slices.Sort(all)
	return all
}
