package conformance

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// Result is the outcome of one case. It has passed if it has no Failures, and was
// not Skipped. Later releases may add fields.
type Result struct {
	// Name is that of the subtest, such as Rule05_ToldFirst/CutOffHolder/Writer.
	// Its first part is the topic.
	Name     string
	Failures []string
	// Calls shows the last calls to the backend before the first failure.
	Calls string
	// Skipped is the reason why the case does not apply.
	Skipped  string
	Duration time.Duration
	// Done counts the results so far, this one included, out of Total.
	Done, Total int
}

// Check is [Run] for a program. It calls report as each case ends, never twice at
// once. A case that fails is no error: Check returns one only for a bad harness,
// or if ctx ends. It then stops the cases, which are not reported, and returns
// when their clients have unlocked and closed.
//
// Without the harness's hooks, the suite changes no setting of a server and
// writes only under [Harness.Prefix]. Its entries and records expire by themselves.
func Check(ctx context.Context, h Harness, report func(Result)) error {
	h, err := h.resolve()
	if err != nil {
		return fmt.Errorf("conformance: %w", err)
	}
	var (
		list = h.chosen()
		mu   sync.Mutex
		done int
	)
	schedule(ctx, h, list, func(name string, check func(context.Context) verdict) {
		began := time.Now()
		v := check(ctx)
		took := time.Since(began)
		mu.Lock()
		defer mu.Unlock()
		if ctx.Err() == nil { // a case that was stopped has not passed
			done++
			report(Result{Name: name, Failures: v.failures, Calls: v.calls, Skipped: v.skipped, Duration: took, Done: done, Total: len(list)})
		}
	})
	if done < len(list) {
		return context.Cause(ctx)
	}
	return nil
}
