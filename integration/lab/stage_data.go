package lab

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

// The faults in this file can make servers forget a lock.

const (
	// headStart is how long B has the restarted servers to itself.
	headStart = 2 * time.Second
	clockStep = 30 * time.Second
)

func restartOne(j *injection) {
	j.splitRedLock()
	j.crash([]*testbed.Node{j.target}, (*testbed.Node).Kill, nil)
}

func restartMajority(j *injection) { j.crash(j.majority(), (*testbed.Node).Kill, nil) }

func restartAll(j *injection) { j.crash(everyNode(j.bed), (*testbed.Node).Kill, nil) }

// writeUnsynced gives a power cut something to drop, also on a server that syncs every write.
func writeUnsynced(j *injection) {
	j.must(each(j.ctx, everyNode(j.bed), func(n *testbed.Node, ctx context.Context) error {
		_, err := n.Exec(ctx, "sh", "-c", "echo unsynced >data/witness")
		return err
	}))
}

func cutPower(j *injection) {
	j.crash(everyNode(j.bed), func(n *testbed.Node, ctx context.Context) error {
		dropped, err := n.CutPower(ctx)
		if err == nil && dropped == 0 {
			return errors.New(n.Name + " kept what it had not synced")
		}
		return err
	}, nil)
}

func backUp(j *injection) {
	j.must(j.bed.Backup(j.ctx))
	j.spoilt = true // or a later restart would load the backup
	if j.rig.failsOver() {
		j.target = j.leader()
	}
}

func restoreBackup(j *injection) {
	marked := j.mark()
	j.crash(j.bed.Nodes, (*testbed.Node).Restore, nil)
	reconnect := j.then
	j.then = func() {
		reconnect()
		j.verify(!marked(j.target), "the servers kept what was written after the backup")
	}
}

func rewindClocks(j *injection) {
	j.stepClocks(j.bed.Nodes, clockStep)()
	if j.rig.failsOver() {
		j.target = j.leader() // a Cluster can take the step for a time-out
	}
	j.crash(everyNode(j.bed), (*testbed.Node).Kill, func() { j.stepClocks(j.bed.Nodes, -clockStep)() })
}

// crash has A lock, stops the nodes in the given way, and starts them again. A is cut
// off meanwhile, so that no renewal can warn it before B has asked. If first is not
// nil, it is the beginning of the fault.
func (j *injection) crash(nodes []*testbed.Node, how nodeAction, first func()) {
	defer j.heavy(j.ctx)()
	j.hold()
	if first != nil {
		first()
	}
	j.a.affect((*faultnet.Proxy).Refuse, everyNode(j.bed))
	j.stop(nodes, how)
	j.must(j.revive(j.ctx))
	if j.rig.failsOver() {
		j.leader()
	}
	j.verify(!j.didA(0, told), fmt.Sprintf("the servers were down for %.0f s, until A's lease had run out", (now()-j.origin).Seconds()))
	j.then = func() {
		sleep(j.ctx, headStart)
		j.a.heal(without(everyNode(j.bed), j.hidden...))
	}
}

// splitRedLock stages the critics' case: A and B each reach three nodes, so everything
// rests on the memory of the one that they share.
func (j *injection) splitRedLock() {
	if j.rig.is(testbed.RedLock) {
		j.hidden = j.others()[2:]
		j.a.affect((*faultnet.Proxy).Refuse, j.hidden)
		j.b.affect((*faultnet.Proxy).Refuse, j.others()[:2])
	}
}

func jumpClock(j *injection) {
	j.splitRedLock()
	j.hold()
	j.then = j.stepClocks([]*testbed.Node{j.target}, clockStep)
}

// stepClocks returns the check that the target's clock has moved.
func (j *injection) stepClocks(nodes []*testbed.Node, by time.Duration) (verify func()) {
	before := j.skew()
	j.must(each(j.ctx, nodes, func(n *testbed.Node, ctx context.Context) error { return n.JumpClock(ctx, by) }))
	return func() {
		testify(j, func(ctx context.Context) (bool, error) {
			at, err := j.witness(j.target).clock(ctx)
			if err == nil && (time.Until(at)-before-by).Abs() > clockStep/6 {
				err = errors.New("the server's clock did not move")
			}
			return true, err
		})
	}
}

func evict(j *injection) {
	j.hold()
	masters := j.bed.Nodes
	if j.rig.failsOver() {
		masters = []*testbed.Node{j.target}
	}
	j.must(each(j.ctx, masters, func(n *testbed.Node, ctx context.Context) error {
		db := j.witness(n).(redisWitness).connect()
		defer db.Close()
		return errors.Join(overfill(ctx, db), db.ConfigSet(ctx, "maxmemory", "0").Err())
	}))
}

// overfill limits the server's memory, and writes several times what is left.
func overfill(ctx context.Context, db *redis.Client) error {
	const room, entry = 256 << 10, 32 << 10
	before := db.InfoMap(ctx)
	used, err := strconv.Atoi(before.Item("Memory", "used_memory"))
	if err != nil {
		return errors.Join(before.Err(), err)
	}
	cache := db.Pipeline()
	cache.ConfigSet(ctx, "maxmemory", strconv.Itoa(used+room))
	for i := range 8 * room / entry {
		cache.Set(ctx, fmt.Sprint(slotTag, "cache", now(), i), strings.Repeat("x", entry), 5*time.Second)
	}
	replies, _ := cache.Exec(ctx) // each has its own error
	if i := slices.IndexFunc(replies, func(c redis.Cmder) bool { return c.Err() != nil && !redis.IsOOMError(c.Err()) }); i >= 0 {
		return replies[i].Err()
	}
	after := db.InfoMap(ctx)
	if after.Err() != nil || after.Item("Stats", "evicted_keys") == before.Item("Stats", "evicted_keys") {
		return errors.Join(after.Err(), errors.New("the server evicted nothing"))
	}
	return nil
}
