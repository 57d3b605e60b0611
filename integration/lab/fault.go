package lab

import (
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

// A fault is one thing that goes wrong, at the worst moment for worker A.
type fault struct {
	id, title string
	// covered is what a set-up must declare to promise one holder under this
	// fault. Zero is every set-up.
	covered dlock.Guarantees
	// stage injects the fault. Worker B asks for the lock as soon as it returns.
	stage func(*trial)
	// then, if set, plays the rest of the fault while B asks.
	then func(*trial)
}

// nobody is a guarantee that no set-up declares.
const nobody = ^dlock.Guarantees(0)

var faults = []fault{
	{"none", "No fault", 0, func(t *trial) { t.hold("no fault") }, nil},
	{"killed", "Holder killed", 0, killHolder, nil},
	{"cut", "Holder cut off", 0, cutHolder, nil},
	{"delayed", "Replies delayed", 0, delayReplies, healReplies},
	{"frozen", "Holder frozen", nobody, freezeHolder, thawHolder},
	{"restart", "Server restarts", dlock.SurvivesRestart, restartServer, finishRestart},
	{"gone", "Server gone for good", dlock.SurvivesNodeLoss, loseServer, awaitLeader},
	{"lag", "Failover, replica behind", dlock.SurvivesNodeLoss, failOverBehind, awaitLeader},
	{"isolated", "Holder isolated with leader", dlock.SurvivesNodeLoss, isolateLeader, awaitLeader},
	{"clock", "Server's clock jumps", dlock.SurvivesClockJump, jumpClock, nil},
	{"majority", "Majority lost", dlock.SurvivesRestart, loseMajority, restoreMajority},
}

// Faults of one kind share a set of servers.
type faultKind int

const (
	onHolder faultKind = iota
	onServers
	onClock
)

func (f fault) kind() faultKind {
	switch f.covered {
	case 0, nobody:
		return onHolder
	case dlock.SurvivesClockJump:
		return onClock
	default:
		return onServers
	}
}

// meaningless says why s cannot have this fault, if it cannot.
func (f fault) meaningless(s setup) string {
	switch {
	case f.id == "lag" && !s.replicates():
		return "the set-up has no replicas"
	case f.id == "isolated" && s.spec.Kind == testbed.Redis:
		return "the set-up has no second server"
	}
	return ""
}

const (
	// outlast is safely longer than a lease. The faults that end, end after it.
	outlast = lease * 5 / 4
	// betweenRenewals leaves B some time before A's next renewal shows A the damage.
	betweenRenewals = lease / 4
)

func killHolder(t *trial) {
	t.hold("A is killed")
	t.record(t.a.name, killed, "")
	t.must(t.a.cmd.Process.Kill())
}

func cutHolder(t *trial) {
	t.hold("A is cut off")
	t.a.affect((*faultnet.Proxy).Silence, t.everyNode())
}

// delayReplies has the servers grant the lock, and the news outlast the lease.
func delayReplies(t *trial) {
	witness, err := dlock.Open(t.ctx, t.setup.url(t.bed), dlock.WithDialer(t.bed.Dial))
	if t.must(err); err != nil {
		return
	}
	defer witness.Close()
	// On ZooKeeper a name's first lock takes several round trips, so A's must not be it.
	t.must(dlock.Do(t.ctx, witness.Mutex(t.name), func(context.Context, *dlock.Lease) error { return nil }))
	t.record("", injected, "replies to A are delayed")
	t.a.affect(func(p *faultnet.Proxy) { p.Delay(0, outlast) }, t.everyNode())
	t.a.advance(stepLock)
	t.expect("the servers to grant A the lock", func() bool {
		entries, err := witness.Inspect(t.ctx, t.name)
		return err == nil && len(entries) > 0 && entries[0].Held && entries[0].PID == t.a.cmd.Process.Pid
	})
}

func healReplies(t *trial) {
	t.sleep(outlast)
	t.a.affect((*faultnet.Proxy).Heal, t.everyNode())
}

// freezeHolder stops A between its check of the lease and its write.
func freezeHolder(t *trial) {
	t.hold("A is frozen between its check and its write")
	t.a.advance(stepCheck)
	t.expect("A to check its lease", t.did(t.a, checked))
	t.must(t.a.cmd.Process.Signal(syscall.SIGSTOP))
	t.record(t.a.name, frozen, "")
}

func thawHolder(t *trial) {
	t.sleep(outlast)
	t.expect("B to pay", t.did(t.b, wrote))
	t.record(t.a.name, thawed, "")
	t.must(t.a.cmd.Process.Signal(syscall.SIGCONT))
}

func restartServer(t *trial) {
	t.splitRedLock()
	t.hold("the server crashes and restarts")
	t.kill(t.target)
	if !t.setup.consensus() {
		t.must(t.revive(t.ctx))
		t.stagedWithin(betweenRenewals)
	}
}

// finishRestart starts a member of a consensus, which is too slow for B to wait for.
func finishRestart(t *trial) {
	t.must(t.revive(t.ctx))
	awaitLeader(t)
}

func jumpClock(t *trial) {
	t.splitRedLock()
	t.hold("the server's clock jumps 30 s ahead")
	t.must(t.target.JumpClock(t.ctx, 30*time.Second))
	t.stagedWithin(betweenRenewals)
}

// splitRedLock stages the critics' case: A reaches nodes 1 to 3 and B nodes 3
// to 5, so everything rests on the memory of the third.
func (t *trial) splitRedLock() {
	if nodes := t.bed.Nodes; t.setup.spec.Kind == testbed.RedLock {
		t.a.affect((*faultnet.Proxy).Refuse, nodes[3:])
		t.b.affect((*faultnet.Proxy).Refuse, nodes[:2])
		t.target = nodes[2]
	}
}

func loseServer(t *trial) {
	t.hold("the server is gone")
	t.kill(t.target)
}

// failOverBehind leaves one replica behind, and has Sentinel prefer that one. The
// dead leader stays cut off, or its kernel would deliver the rest.
func failOverBehind(t *trial) {
	behind := without(t.bed.Nodes, t.target)[0]
	if t.setup.consensus() {
		t.must(t.bed.Partition(t.ctx, behind))
	} else {
		for _, n := range t.bed.Nodes {
			_, err := n.CLI(t.ctx, "config", "set", "replica-priority", map[bool]string{true: "1", false: "100"}[n == behind])
			t.must(err)
		}
		t.must(t.bed.Sever(t.ctx, []*testbed.Node{behind}, []*testbed.Node{t.target}))
	}
	t.hold("the leader dies with one replica behind")
	if !t.setup.consensus() { // or A's retries, which a longer lease would not have begun, tell it at once
		t.a.affect((*faultnet.Proxy).Refuse, t.bed.Nodes)
	}
	t.must(t.bed.Partition(t.ctx, t.target))
	t.kill(t.target)
	t.must(behind.Heal(t.ctx))
}

// isolateLeader leaves A with the largest minority, and B with the rest.
func isolateLeader(t *trial) {
	minority := t.sites(len(t.bed.Nodes) / 2)
	rest := without(t.everyNode(), minority...)
	if t.setup.consensus() { // so that A's session is with the leader from the start
		t.a.affect((*faultnet.Proxy).Refuse, rest)
	}
	t.hold("A and the leader are cut off from the rest")
	t.a.affect((*faultnet.Proxy).Refuse, rest)
	t.b.affect((*faultnet.Proxy).Refuse, minority)
	if t.setup.replicates() {
		t.must(t.bed.Partition(t.ctx, minority...))
	}
}

func loseMajority(t *trial) {
	t.hold("a majority of the servers dies")
	t.kill(t.sites(len(t.bed.Nodes)/2 + 1)...)
}

func restoreMajority(t *trial) {
	t.sleep(outlast)
	if t.setup.spec.Kind == testbed.Sentinel && t.did(t.b, granted)() {
		t.must(errors.New("a failover had begun before the sentinels died"))
	}
	t.must(t.revive(t.ctx))
}

// awaitLeader keeps a slow failover from passing for a safe one.
func awaitLeader(t *trial) {
	if t.setup.replicates() {
		_, err := t.bed.Leader(t.ctx)
		t.must(err)
	}
}

func (t *trial) everyNode() []*testbed.Node { return slices.Concat(t.bed.Nodes, t.bed.Sentinels) }

// sites returns n servers, the target first, and as many sentinels.
func (t *trial) sites(n int) []*testbed.Node {
	servers := append([]*testbed.Node{t.target}, without(t.bed.Nodes, t.target)...)
	return append(servers[:n], t.bed.Sentinels[:min(n, len(t.bed.Sentinels))]...)
}

func without(nodes []*testbed.Node, drop ...*testbed.Node) []*testbed.Node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *testbed.Node) bool { return slices.Contains(drop, n) })
}
